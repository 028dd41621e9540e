"""PyTorch's, CuPy's and JAX's arrays on a real NVIDIA GPU."""

import gc

import numpy as np
import pytest

import inloco as il
from tests.helpers.devices import absence

COUNT = 1 << 20
VALUES = np.arange(COUNT, dtype=np.float32)
# Of the GPU's clock: long enough for the host to run ahead of a stream.
DELAY_CYCLES = 100_000_000
TYPES = ["bool", "uint8", "int16", "int64", "float16", "bfloat16", "float32", "float64"]


@pytest.fixture(autouse=True)
def _real_gpu(request):
    if request.config.pluginmanager.has_plugin("tests.simulated_cuda"):
        pytest.skip("other libraries cannot use the simulated driver")
    if reason := absence("cuda"):
        pytest.skip(reason)


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return torch


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def jax(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA")
    return jax


@il.jit
def affine(x):
    return x * 2 + 1


@pytest.mark.parametrize("dtype", TYPES)
def test_views_of_tensors_are_read_and_written_where_they_lie(torch, dtype):
    x = (torch.arange(6 * 50, device="cuda") % 7).reshape(6, 50).to(getattr(torch, dtype))
    for view in (x, x.T, x[1::2, 3:], x[2, 1], x[:0], x[1].expand(3, 50)):
        result = torch.from_dlpack(il.copy(view))
        assert result.is_cuda and result.dtype == x.dtype and torch.equal(result, view)
    out, expected = torch.zeros_like(x), torch.zeros_like(x)
    target = out[:, 1::2]
    assert il.copy(x[:, ::2], out=target) is target
    expected[:, 1::2] = x[:, ::2]
    assert torch.equal(out, expected)


def test_a_binding_follows_pytorchs_current_stream(torch):
    values = torch.from_numpy(VALUES).cuda()
    x = torch.zeros_like(values)
    binding = affine.compile(x).bind(x, out=x)
    binding.dispatch()
    for turn, stream in enumerate([torch.cuda.Stream(), torch.cuda.default_stream(), torch.cuda.Stream()]):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(DELAY_CYCLES)
            torch.add(values, turn, out=x)
            binding.dispatch()
            np.testing.assert_array_equal(x.cpu().numpy(), (VALUES + turn) * 2 + 1)


def test_pytorch_waits_for_a_result_and_keeps_it_alive(torch):
    x, stream = torch.from_numpy(VALUES).cuda(), torch.cuda.Stream()
    affine(x)
    torch.cuda._sleep(DELAY_CYCLES)
    x += 1
    result = affine(x)
    with torch.cuda.stream(stream):
        shared = torch.from_dlpack(result)
        assert torch.from_dlpack(result).data_ptr() == shared.data_ptr()
        del result
        gc.collect()
        affine(torch.zeros_like(x))
        np.testing.assert_array_equal(shared.cpu().numpy(), (VALUES + 1) * 2 + 1)


def test_a_tensor_is_given_back_and_its_device_left_current(torch):
    before = torch.cuda.memory_allocated(), torch.cuda.current_device()
    x = torch.ones(COUNT, device="cuda")
    affine(x, out=x)
    del x
    gc.collect()
    assert (torch.cuda.memory_allocated(), torch.cuda.current_device()) == before


def test_tensors_that_cannot_be_used_are_refused(torch):
    with pytest.raises(il.ArgumentError, match="detach"):
        affine(torch.ones(3, device="cuda", requires_grad=True))
    with pytest.raises(il.DTypeError):
        affine(torch.ones(3, device="cuda", dtype=torch.complex64))
    x = torch.ones(3, device="cuda")
    binding = affine.compile(x).bind(x, out=x)
    x.resize_(COUNT)
    with pytest.raises(il.ArgumentError, match="has moved"):
        binding.dispatch()


def test_cupy_arrays_are_used_where_they_lie(cupy):
    x = cupy.asarray(VALUES)
    np.testing.assert_array_equal(cupy.from_dlpack(affine(x[::-3])).get(), VALUES[::-3] * 2 + 1)
    assert affine(x, out=x) is x
    np.testing.assert_array_equal(x.get(), VALUES * 2 + 1)
    with cupy.cuda.using_allocator(cupy.cuda.malloc_managed):
        managed = cupy.arange(100, dtype="float32")
    np.testing.assert_array_equal(affine(managed).get(), VALUES[:100] * 2 + 1)


def test_a_binding_follows_cupys_current_stream(cupy):
    delay = cupy.RawKernel(
        'extern "C" __global__ void delay() '
        f"{{ for (long long start = clock64(); clock64() - start < {DELAY_CYCLES};); }}",
        "delay",
    )
    values, x = cupy.asarray(VALUES), cupy.zeros(COUNT, "float32")
    binding = affine.compile(x).bind(x, out=x)
    binding.dispatch()
    for turn in range(3):
        cupy.cuda.Device().synchronize()
        with cupy.cuda.Stream(non_blocking=True):
            delay((1,), (1,), ())
            cupy.add(values, turn, out=x)
            binding.dispatch()
            np.testing.assert_array_equal(x.get(), (VALUES + turn) * 2 + 1)


def test_jax_arrays_are_read_but_never_written(jax):
    x = jax.numpy.asarray(VALUES) + 1
    result = jax.numpy.from_dlpack(affine(x))
    assert result.devices() == x.devices()
    np.testing.assert_array_equal(np.asarray(result), (VALUES + 1) * 2 + 1)
    with pytest.raises(il.AliasingError, match="read-only"):
        affine(x, out=x)


def test_one_call_may_mix_the_libraries(torch, cupy, jax):
    out = cupy.zeros(COUNT, "float32")
    il.add(torch.from_numpy(VALUES).cuda(), jax.numpy.asarray(VALUES), out=out)
    np.testing.assert_array_equal(out.get(), VALUES * 2)
