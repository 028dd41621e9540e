"""A GPU's memory, from a pool of the driver's that allocates and frees in the queue's order."""

from cuda.bindings import driver

from inloco._base.errors import ShapeError
from inloco._devices.cuda.context import QUEUE, Context, call, failure
from inloco._devices.device import Device, Memory


class Block(Memory):
    # Whether another library has taken the block. It may go on to use it on any stream, and cannot tell us.
    is_exported = False
    # Whether one took it for a stream that the queue does not wait for.
    is_on_other_streams = False

    def __init__(self, device: Device, context: Context, address: int, size: int) -> None:
        super().__init__(device, address, address)
        self._context, self._size = context, size
        self._release = (driver.cuMemFreeAsync, address, QUEUE)

    @property
    def is_shared(self) -> bool:
        return self.is_on_other_streams

    def __del__(self) -> None:
        if self.is_exported:
            self._context.discarded_busy.append((self._size, *self._release))
        else:
            self._context.discarded.append(self._release)


class Pool:
    """Our own, so that its settings and its trimming leave other libraries' memory alone."""

    def __init__(self, context: Context, number: int, capacity: int) -> None:
        self._context, self._capacity = context, capacity
        properties = driver.CUmemPoolProps()
        properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = number
        with context:
            self._handle = call(driver.cuMemPoolCreate, properties)
            # By default a pool gives its free memory back at every wait.
            threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
            call(driver.cuMemPoolSetAttribute, self._handle, threshold, driver.cuuint64_t(2**64 - 1))

    def allocate(self, device: Device, size: int) -> Block:
        # An empty block has an address too.
        size = max(size, 1)
        if size <= self._capacity:
            with self._context:
                self._context.collect()
                address = self._take(size)
                if address is None:
                    self.trim()
                    address = self._take(size)
                if address is not None:
                    return Block(device, self._context, address, size)
        raise ShapeError(
            f"there is not enough memory on {device.name} for {size} bytes; it has {self._capacity} in all"
        )

    def _take(self, size: int) -> int | None:
        status, pointer = driver.cuMemAllocFromPoolAsync(size, self._handle, QUEUE)
        if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            return None
        if status:
            raise failure(driver.cuMemAllocFromPoolAsync, status)
        return int(pointer)

    def trim(self) -> None:
        with self._context:
            self._context.collect(everything=True)
            # A block counts as free only once the host has seen the queue pass its release.
            self._context.finish()
            call(driver.cuMemPoolTrimTo, self._handle, 0)
