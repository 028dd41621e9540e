"""The public interface on the simulated driver, with stand-ins for other libraries' arrays."""

import gc

import numpy as np
import pytest

import inloco as il
from tests.simulated_cuda.driver_cases import current  # noqa: F401
from tests.simulated_cuda.lenders import Consumer, CupyArray, JaxArray, Lent, TorchTensor, device_array

# ruff: noqa: F811
VALUES = np.random.default_rng(0).normal(size=(37, 50)).astype(np.float32)
WEIGHTS = np.random.default_rng(1).normal(size=(50, 70)).astype(np.float32)


@il.jit
def affine(x):
    return x * 2 + 1


@il.jit(check_numerics=True)
def layer(x):
    return il.softmax(il.tanh(x @ WEIGHTS), -1)


def test_a_view_is_used_where_it_lies_and_given_back(driver):
    whole, expected = device_array(driver.gpus[0], VALUES), VALUES.copy()
    lent = Lent(driver, whole[::-1, 1:])
    driver.calls.clear()
    assert affine(lent, out=lent) is lent
    assert not {"cuMemcpyHtoD", "cuMemcpyHtoDAsync", "cuMemcpyDtoH"} & set(driver.calls)
    expected[:, 1:] = VALUES[:, 1:] * 2 + 1
    np.testing.assert_array_equal(whole, expected)
    np.testing.assert_array_equal(affine(affine(lent)).get(), (expected[::-1, 1:] * 2 + 1) * 2 + 1)
    gc.collect()
    assert lent.deletions == lent.exports


def test_the_arrays_choose_the_gpu(driver):
    first, second = (Lent(driver, device_array(driver.gpus[each], VALUES), number=each) for each in (0, 1))
    result = affine(second)
    assert result.device == "cuda:1"
    np.testing.assert_array_equal(result.get(), VALUES * 2 + 1)
    with pytest.raises(il.DeviceError, match="cuda:1"):
        il.add(first, second)


def test_a_jax_array_is_not_written(driver, current):
    array = JaxArray(driver, device_array(driver.gpus[0], VALUES), is_legacy=True)
    with pytest.raises(il.AliasingError, match="read-only"):
        affine(array, out=array)


@pytest.mark.parametrize("kind", [TorchTensor, CupyArray])
def test_a_bound_plan_is_one_launch_and_one_read_on_the_current_stream(driver, current, kind):
    x, y = (device_array(driver.gpus[0], each) for each in (VALUES * 0, VALUES @ WEIGHTS))
    program = layer.compile(kind(driver, x))
    binding = program.bind(kind(driver, x), out=kind(driver, y))
    binding.dispatch()
    assert program.kernel_count > 1
    for scale in (0.1, 0.2):
        current.switch()
        current.stream.add(lambda scale=scale: np.multiply(VALUES, scale, out=x))
        driver.calls.clear()
        binding.dispatch()
        work = {name: count for name, count in driver.calls.items() if "Launch" in name or "Mem" in name}
        assert work == {"cuGraphLaunch": 1, "cuMemcpyDtoH": 1}
        shares = np.exp(np.tanh(VALUES.astype(np.float64) * scale @ WEIGHTS))
        np.testing.assert_allclose(y, shares / shares.sum(-1, keepdims=True), rtol=1e-5)
    x[5, 7] = np.nan
    with pytest.raises(il.NumericsError) as caught:
        binding.dispatch()
    assert (caught.value.operator, caught.value.index) == ("input", (5, 7))


@pytest.mark.parametrize("kind", [TorchTensor, Lent])
@pytest.mark.parametrize("position", [0, 1])
@pytest.mark.parametrize(
    ("rows", "later", "moves"), [(5, 5, True), (5, 9, True), (5, 9, False), (0, 5, True)]
)
def test_a_binding_refuses_a_tensor_that_was_resized(driver, current, kind, position, rows, later, moves):
    gpu = driver.gpus[0]
    blocks = [device_array(gpu, VALUES) for _ in range(2)]
    tensors = [kind(driver, each[:rows]) for each in blocks]
    program = affine.compile(il.TensorDesc(("n", 50), "float32"))
    binding = program.bind(tensors[0], out=tensors[1])
    binding.dispatch()
    gpu.finish()
    tensors[position].view = (device_array(gpu, VALUES) if moves else blocks[position])[:later]
    if moves:
        gpu.free(blocks[position].ctypes.data)
    with pytest.raises(il.ArgumentError, match="bind it again"):
        binding.dispatch()


@pytest.mark.parametrize("is_named", [False, True])
def test_a_results_memory_is_kept_while_any_stream_may_read_it(driver, is_named):
    gpu, (handle, stream), seen = driver.gpus[0], driver.side_stream(), []
    x = Lent(driver, device_array(gpu, VALUES))
    consumer = Consumer(affine(x).__dlpack__(stream=handle if is_named else None))
    address = consumer.tensor.data
    stream.add(gpu.legacy.mark())
    stream.add(lambda: seen.append(gpu.bytes_at(address, VALUES.nbytes).view(np.float32).copy()))
    consumer.close()
    gc.collect()
    affine(affine(x)).get()
    affine.release()
    stream.finish()
    np.testing.assert_array_equal(seen, [(VALUES * 2 + 1).ravel()])
    assert not gpu.holds(address)


@pytest.mark.parametrize("is_bound", [False, True])
def test_a_result_is_written_again_in_order_with_the_stream_that_took_it(driver, is_bound):
    gpu, (handle, stream), seen = driver.gpus[0], driver.side_stream(), []
    result = affine(Lent(driver, device_array(gpu, VALUES)))
    binding = affine.compile(result).bind(result, out=result)
    consumer = Consumer(result.__dlpack__(stream=handle))
    for _ in range(2):
        stream.add(lambda: seen.append(consumer.read(gpu, "float32")))
        binding.dispatch() if is_bound else affine(result, out=result)
    consumer.close()
    np.testing.assert_array_equal(seen, [VALUES * 2 + 1, (VALUES * 2 + 1) * 2 + 1])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8", "uint32", "int64"])
def test_the_dialects_conversions_match_the_processors(dtype):
    edges = [0, -0.0, 1e-40, 6e-8, 0.9, -1.5, 65519.9, 65520, 2**31, 2**32, 2**63, -(2**63), np.inf, np.nan]
    x = np.float32([*edges, *VALUES[0] * 100])

    def there_and_back(x):
        return il.cast(il.cast(x, dtype) + il.cast(x, dtype), "float64")

    results = [il.jit(there_and_back, device=each)(x) for each in ("cuda", "cpu")]
    np.testing.assert_array_equal(*results, strict=True)
