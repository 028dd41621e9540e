"""The kernels with the largest frames, on the smallest stack that the guide allows."""

import pytest

from tests.helpers.processes import run_fresh

SCRIPT = """
from tests.schedule.test_winograd import model_of, normal

image, rows, series = normal(1, 64, 28, 28), normal(200, 128).astype("float64"), normal(1, 1, 400_000)
layer = model_of("c = Conv(x, w) y = Tanh(c)", image.shape, w=normal(64, 64, 3, 3))
spoilt = np.where(image > 4, np.nan, image)


def softmaxes(x):
    for _ in range(8):
        x = il.softmax(il.tanh(x), -1)
    return x


calls = [
    (il.load(layer, check_numerics=True), image),
    (il.load(layer), spoilt),
    (il.jit(lambda x: il.conv(x, x.reshape(-1, 64, 2, 2))), image),
    (il.jit(lambda x: il.softmax(x @ x.T, -1) @ x), rows),
    (il.jit(softmaxes), normal(3, 4096).astype("float64")),
    (il.jit(softmaxes), normal(3, 16384).astype("float64")),
    (il.jit(lambda x: il.argmax(il.softmax(x, -1), -1), check_numerics=True), normal(3, 32768)),
    (il.jit(lambda x: il.argsort(x)), series),
    (il.jit(lambda x: il.max_pool(x, 6000, strides=256)), series),
    (il.jit(lambda x: il.max_pool(x, 4000, strides=3000)), series),
]
# Before any kernel has run, so that the pool's threads get this size too.
threading.stack_size(256 << 10)
results = []
thread = threading.Thread(target=lambda: results.extend(program(x) for program, x in calls))
thread.start()
thread.join()
for (program, x), result in zip(calls, results, strict=True):
    np.testing.assert_array_equal(result, program(x))
print(len(results))
"""


@pytest.mark.cpu_only
def test_threads_of_256_kilobytes_compile_and_run_them():
    assert run_fresh(SCRIPT) == ["10"]
