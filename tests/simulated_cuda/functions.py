"""The functions of CUDA's driver that inloco calls, with their C signatures and their documented rules."""

import ctypes
import itertools
import threading
import traceback
from collections import Counter
from ctypes import POINTER, c_char_p, c_int, c_int64, c_uint, c_uint64
from types import SimpleNamespace

from cuda.bindings import driver as bindings

from inloco._artifact.source import ENTRY
from tests.simulated_cuda.hardware import Gpu, Stream, Violation, require
from tests.simulated_cuda.native import Library

Word, WordOut, IntOut = c_uint64, POINTER(c_uint64), POINTER(c_int)
LEGACY, PER_THREAD = 1, 2
ATTRIBUTES = bindings.CUdevice_attribute
NEED_NO_START = ("cuInit", "cuGetErrorString")


def status_of(name):
    return int(getattr(bindings.CUresult, f"CUDA_ERROR_{name}"))


class ThreadState(threading.local):
    def __init__(self):
        self.contexts = []


class Driver:
    def __init__(self, folder):
        self.gpus = [Gpu("Simulated GPU", 90, 4 << 30), Gpu("Small simulated GPU", 80, 64 << 20)]
        self.version = 13_000
        self.calls, self.violations = Counter(), []
        # A status for a function to return the next time, by its name.
        self.failures = {}
        # The source, architecture and bytes of each cubin, by its address.
        self.images = {}
        self.lock, self.thread = threading.RLock(), ThreadState()
        self.objects, self._numbers = {}, itertools.count(0x1000, 0x10)
        self._contexts = [self.add("context", gpu=gpu) for gpu in self.gpus]
        self._is_started, self._callbacks, self._allocations, self._pinned = False, {}, {}, {}
        self._library = Library(folder, self._find)

    def _find(self, name, version):
        name = name.decode()
        if not hasattr(self, name):
            return None
        if name not in self._callbacks:
            signature = ctypes.CFUNCTYPE(c_int, *getattr(self, name).__annotations__.values())
            self._callbacks[name] = signature(lambda *arguments: self._enter(name, arguments))
        return ctypes.cast(self._callbacks[name], ctypes.c_void_p).value

    def _enter(self, name, arguments):
        with self.lock:
            self.calls[name] += 1
            try:
                require(self._is_started or name in NEED_NO_START, "NOT_INITIALIZED", "cuInit comes first")
                refusal = self.failures.pop(name, None) or getattr(self, name)(*arguments)
                return status_of(refusal) if refusal else 0
            except Violation as violation:
                self.violations.append(f"{name}: {violation.args[1]}")
                return status_of(violation.args[0])
            except BaseException:
                self.violations.append(traceback.format_exc())
                return status_of("UNKNOWN")

    def add(self, kind, **fields):
        handle = next(self._numbers)
        self.objects[handle] = SimpleNamespace(kind=kind, **fields)
        return handle

    def count(self, kind):
        return sum(each.kind == kind for each in self.objects.values())

    def _get(self, kind, handle):
        found = self.objects.get(handle)
        require(found and found.kind == kind, "INVALID_HANDLE", f"{handle:#x} is not a live {kind}")
        return found

    def _remove(self, kind, handle):
        self._get(kind, handle)
        return self.objects.pop(handle)

    def _gpu(self, number):
        require(0 <= number < len(self.gpus), "INVALID_DEVICE", f"there is no device {number}")
        return self.gpus[number]

    def _current(self):
        require(self.thread.contexts, "INVALID_CONTEXT", "the thread has no current context")
        return self.objects[self.thread.contexts[-1]].gpu

    def _stream(self, handle):
        # The per-thread stream is ordered with the legacy one, so the two can be one here.
        is_default = handle in (0, LEGACY, PER_THREAD)
        return self._current().legacy if is_default else self._get("stream", handle).stream

    def side_stream(self, number=0):
        """The handle and the work of a stream that does not wait for the legacy one, as PyTorch's do not."""
        stream = Stream(self.gpus[number])
        self.gpus[number].streams.append(stream)
        return self.add("stream", stream=stream), stream

    # Devices and contexts

    def cuDriverGetVersion(self, version: IntOut):
        version[0] = self.version

    def cuGetErrorString(self, status: c_int, text: POINTER(c_char_p)):
        text[0] = b"simulated"

    def cuInit(self, flags: c_uint):
        require(not flags, "INVALID_VALUE", "flags must be 0")
        self._is_started = True

    def cuDeviceGetCount(self, count: IntOut):
        count[0] = len(self.gpus)

    def cuDeviceGet(self, device: IntOut, number: c_int):
        self._gpu(number)
        device[0] = number

    def cuDeviceGetName(self, name: Word, length: c_int, device: c_int):
        ctypes.memmove(name, (self._gpu(device).name.encode() + b"\0").ljust(length, b"?"), length)

    def cuDeviceTotalMem(self, size: WordOut, device: c_int):
        size[0] = self._gpu(device).capacity

    def cuDeviceGetAttribute(self, value: IntOut, attribute: c_int, device: c_int):
        major, minor = divmod(self._gpu(device).architecture, 10)
        value[0] = {
            ATTRIBUTES.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: major,
            ATTRIBUTES.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: minor,
            ATTRIBUTES.CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: 1,
        }[attribute]

    def cuDevicePrimaryCtxRetain(self, context: WordOut, device: c_int):
        self._gpu(device)
        context[0] = self._contexts[device]

    def cuCtxPushCurrent(self, context: Word):
        self._get("context", context)
        self.thread.contexts.append(context)

    def cuCtxPopCurrent(self, context: WordOut):
        self._current()
        context[0] = self.thread.contexts.pop()

    def cuCtxSynchronize(self):
        self._current().finish()

    # Streams and events

    def cuStreamSynchronize(self, stream: Word):
        self._stream(stream).finish()

    def cuEventCreate(self, event: WordOut, flags: c_uint):
        require(flags < 4, "INVALID_VALUE", f"flags {flags}")
        event[0] = self.add("event", gpu=self._current(), complete=lambda: None)

    def cuEventRecord(self, event: Word, stream: Word):
        event, stream = self._get("event", event), self._stream(stream)
        require(event.gpu is stream.gpu, "INVALID_HANDLE", "the event and the stream are of two contexts")
        event.complete = stream.mark()

    def cuStreamWaitEvent(self, stream: Word, event: Word, flags: c_uint):
        require(not flags, "INVALID_VALUE", "flags must be 0 outside a capture")
        self._stream(stream).add(self._get("event", event).complete)

    def cuEventDestroy(self, event: Word):
        self._remove("event", event)

    # Memory

    def cuMemPoolCreate(self, pool: WordOut, properties: Word):
        properties = bindings.CUmemPoolProps(properties)
        require(
            properties.allocType == bindings.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
            and properties.location.type == bindings.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE,
            "INVALID_VALUE",
            "a pool's memory must be pinned, on a device",
        )
        pool[0] = self.add("pool", gpu=self._gpu(properties.location.id), threshold=0)

    def cuMemPoolSetAttribute(self, pool: Word, attribute: c_int, value: WordOut):
        assert attribute == bindings.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        self._get("pool", pool).threshold = value[0]

    def cuMemPoolTrimTo(self, pool: Word, kept: Word):
        self._get("pool", pool)

    def cuMemAllocFromPoolAsync(self, address: WordOut, size: Word, pool: Word, stream: Word):
        gpu = self._get("pool", pool).gpu
        require(gpu is self._stream(stream).gpu, "INVALID_VALUE", "the pool is of another device")
        if gpu.used + size > gpu.capacity:
            return "OUT_OF_MEMORY"
        address[0] = gpu.allocate(size) if size else 0
        self._allocations[address[0]] = gpu, size
        gpu.used += size

    def cuMemFreeAsync(self, address: Word, stream: Word):
        stream = self._stream(stream)
        require(address in self._allocations, "INVALID_VALUE", f"{address:#x} is not allocated")
        gpu, size = self._allocations.pop(address)
        gpu.used -= size
        stream.add(lambda: gpu.free(address))

    def cuMemcpyHtoD(self, target: Word, source: Word, size: Word):
        gpu = self._current()
        gpu.legacy.finish()
        # It returns once the bytes are staged.
        staged = memoryview(ctypes.string_at(source, size))
        gpu.bytes_at(target, size)
        gpu.legacy.add(lambda: gpu.bytes_at(target, size).__setitem__(..., staged))

    def cuMemAllocHost(self, address: WordOut, size: Word):
        self._current()
        block = ctypes.create_string_buffer(size)
        address[0] = ctypes.addressof(block)
        self._pinned[address[0]] = block

    def cuMemcpyHtoDAsync(self, target: Word, source: Word, size: Word, stream: Word):
        stream = self._stream(stream)
        is_pinned = any(0 <= source - start <= len(block) - size for start, block in self._pinned.items())
        require(is_pinned, "INVALID_VALUE", "nothing says when pageable memory is read")
        stream.add(lambda: ctypes.memmove(stream.gpu.bytes_at(target, size).ctypes.data, source, size))

    def cuMemcpyDtoH(self, target: Word, source: Word, size: Word):
        gpu = self._current()
        gpu.legacy.finish()
        ctypes.memmove(target, gpu.bytes_at(source, size).ctypes.data, size)

    def cuMemcpyDtoDAsync(self, target: Word, source: Word, size: Word, stream: Word):
        stream = self._stream(stream)
        stream.add(
            lambda: stream.gpu.bytes_at(target, size).__setitem__(..., stream.gpu.bytes_at(source, size))
        )

    # Kernels

    def cuModuleLoadData(self, module: WordOut, image: Word):
        gpu = self._current()
        source, architecture, _ = self.images.get(image, (None, None, None))
        require(source, "INVALID_IMAGE", "NVRTC did not make this image")
        require(architecture == gpu.architecture, "NO_BINARY_FOR_GPU", f"the image is for sm_{architecture}")
        module[0] = self.add("module", gpu=gpu, source=source, code=self._library.compile(source), running=0)

    def cuModuleGetFunction(self, function: WordOut, module: Word, name: c_char_p):
        require(self._get("module", module).gpu is self._current(), "INVALID_CONTEXT", "another's module")
        require(name == ENTRY.encode(), "NOT_FOUND", f"there is no kernel named {name}")
        function[0] = module + 1

    def cuModuleUnload(self, module: Word):
        module = self._remove("module", module)
        require(module.gpu is self._current(), "INVALID_CONTEXT", "the module is of another context")
        require(not module.running, "INVALID_VALUE", "a kernel of the module is still queued")

    def _launch(self, function, grid, block, shared_bytes, parameters, extra):
        """Copies the arguments, and gives a function that queues the launch."""
        module = self._get("module", function - 1)
        source = module.source
        require(0 < grid[0] < 2**31 and grid[1:] == (1, 1), "INVALID_VALUE", f"the grid is {grid}")
        require(block == (source.group_size, 1, 1), "INVALID_VALUE", f"the block is {block}")
        require(source.group_size <= 1024, "INVALID_VALUE", "a block has at most 1,024 threads")
        require(not shared_bytes and not extra, "INVALID_VALUE", "the kernel takes only its parameters")
        require(parameters or not source.is_memory, "INVALID_VALUE", "the parameters are missing")
        pointers = ctypes.cast(parameters, POINTER(POINTER(c_int64)))
        words = (c_int64 * len(source.is_memory))(*(pointers[at][0] for at in range(len(source.is_memory))))

        def run():
            module.running -= 1
            fault = self._library.run(module.code, words, grid[0], block[0], module.gpu.ranges())
            require(not fault, "ILLEGAL_ADDRESS", f"a kernel failed: {fault}")

        def queue(stream):
            self._get("module", function - 1)
            require(module.gpu is stream.gpu, "INVALID_HANDLE", "the kernel is of another context")
            module.running += 1
            stream.add(run)

        return queue

    def cuLaunchKernel(
        self,
        function: Word,
        grid_x: c_uint,
        grid_y: c_uint,
        grid_z: c_uint,
        block_x: c_uint,
        block_y: c_uint,
        block_z: c_uint,
        shared_bytes: c_uint,
        stream: Word,
        parameters: Word,
        extra: Word,
    ):
        grid, block = (grid_x, grid_y, grid_z), (block_x, block_y, block_z)
        self._launch(function, grid, block, shared_bytes, parameters, extra)(self._stream(stream))

    # Graphs

    def cuGraphCreate(self, graph: WordOut, flags: c_uint):
        require(not flags, "INVALID_VALUE", "flags must be 0")
        graph[0] = self.add("graph", nodes={})

    def cuGraphAddKernelNode(self, node: WordOut, graph: Word, before: WordOut, count: Word, fields: Word):
        nodes, before = self._get("graph", graph).nodes, before[:count] if count else []
        require(
            len(set(before) & set(nodes)) == count, "INVALID_VALUE", "a dependency is foreign or repeated"
        )
        fields = bindings.CUDA_KERNEL_NODE_PARAMS(fields)
        grid = fields.gridDimX, fields.gridDimY, fields.gridDimZ
        block = fields.blockDimX, fields.blockDimY, fields.blockDimZ
        launch = self._launch(
            int(fields.func), grid, block, fields.sharedMemBytes, fields.kernelParams, fields.extra
        )
        node[0] = next(self._numbers)
        nodes[node[0]] = launch, 1 + max((nodes[each][1] for each in before), default=0)

    def cuGraphInstantiateWithFlags(self, executable: WordOut, graph: Word, flags: Word):
        self._current()
        require(not flags, "INVALID_VALUE", f"flags {flags}")
        # Nodes with no path between them run last to first.
        nodes = self._get("graph", graph).nodes
        order = sorted(nodes, key=lambda node: (nodes[node][1], -node))
        executable[0] = self.add("executable", launches=[nodes[node][0] for node in order])

    def cuGraphLaunch(self, executable: Word, stream: Word):
        for launch in self._get("executable", executable).launches:
            launch(self._stream(stream))

    def cuGraphDestroy(self, graph: Word):
        self._remove("graph", graph)

    def cuGraphExecDestroy(self, executable: Word):
        self._remove("executable", executable)
