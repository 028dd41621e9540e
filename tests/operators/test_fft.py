"""`numpy.fft` on traced tensors, against NumPy's own in double precision."""

import numpy as np
import pytest
from numpy import fft
from numpy.lib.stride_tricks import sliding_window_view

import inloco as il
from tests.helpers.buffers import fenced
from tests.operators.test_complex import draw


def agree(function, *arguments, jitted=None):
    """The error is judged against the whole result, as that of a transform is spread over it."""
    found, typed = (jitted or il.jit(function))(*arguments), function(*arguments)
    exact = function(*(each.astype(np.result_type(each, float)) for each in arguments))
    results = (each if isinstance(each, tuple) else (each,) for each in (found, typed, exact))
    for number, (ours, theirs, wanted) in enumerate(zip(*results, strict=True)):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), number
        assert np.linalg.norm(ours - wanted) <= 6 * np.finfo(ours.dtype).eps * np.linalg.norm(wanted), number


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("length", "dtype"),
    [
        *((each, "complex64") for each in (2, 29, 400, 2048)),
        *((each, "complex128") for each in (1, 46, 77, 8400)),
    ],
)
def test_any_length(length, dtype):
    def function(z):
        return fft.fft(z), fft.ifft(z), fft.rfft(z.real), fft.irfft(z, length)

    agree(function, fenced(draw(11, length, dtype=dtype)))


@pytest.mark.sweep
@pytest.mark.parametrize(("n", "axis"), [(2, 1), (31, 0), (24, 0), (6, 2)])
def test_lengths_axes_and_norms(n, axis):
    def function(z):
        real = fft.fft(z.real, n, axis, "ortho"), fft.rfft(z.imag, n, axis, "forward")
        return *real, fft.ifft(z, n, axis, "forward"), fft.irfft(z, n, axis, "ortho")

    agree(function, fenced(draw(9, 12, 5)))


@pytest.mark.sweep
@pytest.mark.parametrize(
    "function",
    [
        lambda z: (fft.fft2(z), fft.ifftn(z, (4, -1), (0, 2))),
        lambda z: (fft.rfftn(z.real), fft.irfft2(z), fft.rfftn(z.real, axes=(2, 2))),
        lambda z: (fft.ifft2(z.real, norm="ortho"), fft.rfft2(z.imag, (3, 5), (2, 0)), fft.irfftn(z)),
        lambda z: (fft.hfft(z), fft.ihfft(z.real), fft.fftshift(z), fft.ifftshift(z.real, 0)),
        lambda z: (fft.fft(z.real.astype("int8")), fft.fft(z[:0]), fft.fft(z[..., :0], 4), fft.fft(z.T, 8)),
        lambda z: fft.ifft(fft.fft(z.ravel(), 512) ** 2),
    ],
)
def test_other_forms(function):
    agree(function, draw(5, 6, 8))


def test_frequencies_take_a_size_and_a_run_time_spacing():
    frequencies = il.jit(lambda x, step: x[:5] * fft.rfftfreq(x.shape[0], step))
    assert frequencies(np.ones(8), 0.25).tolist() == [0, 0.5, 1, 1.5, 2]


def test_half_precision_has_numpys_types():
    x = np.float16([3, 1])
    signal, spectrum = il.jit(lambda x: (fft.irfft(x), fft.rfft(x)))(x)
    assert (signal.dtype, spectrum.dtype) == (fft.irfft(x).dtype, fft.rfft(x).dtype)
    assert (signal.tolist(), spectrum.tolist()) == ([2, 1], [4, 2])


@pytest.mark.sweep
def test_a_spectrogram_takes_any_length_without_compiling(target):
    window = np.hanning(40).astype("float32")

    def power(x):
        return abs(fft.rfft(sliding_window_view(x, 40)[::16] * window, 48)) ** 2

    jitted = il.jit(power)
    for length in (200, 777):
        before = il.stats()
        agree(power, draw(length, dtype="complex64").real, jitted=jitted)
    assert il.stats() == before


@pytest.mark.cpu_only
def test_threads_and_neighbouring_rows_change_no_bit():
    z = draw(21, 2048)
    alone, shared = (il.jit(lambda z: fft.fft(z), threads=count) for count in (1, 4))
    np.testing.assert_array_equal(shared(z)[3:], alone(z[3:]))


def test_in_place_and_a_bad_row_stays_alone():
    z = draw(9, 16)
    z[4, 3] = np.nan
    wanted = fft.fft(z)
    assert il.jit(lambda z: fft.fft(z, out=z))(z) is z
    np.testing.assert_allclose(z, wanted, atol=1e-14)


def test_a_checked_run_blames_the_transform_or_its_input():
    jitted, x = il.jit(lambda x: fft.rfft(x), check_numerics=True), np.ones((5, 8), "float32")
    assert jitted(x)[:, 0].tolist() == [8] * 5
    with pytest.raises(il.NumericsError, match=r"fft\.rfft at test_fft\.py"):
        jitted(x * 3e38)
    x[3, 5] = np.nan
    with pytest.raises(il.NumericsError, match="input 'x'") as caught:
        jitted(x)
    assert caught.value.index == (3, 5)


def test_dask_splits_the_rows_but_not_the_signal():
    array = pytest.importorskip("dask.array")
    jitted, x = il.jit(lambda x: abs(fft.rfft(x))), draw(6, 8).real
    np.testing.assert_allclose(jitted(array.from_array(x, (3, 8))).compute(), abs(fft.rfft(x)), atol=1e-14)
    with pytest.raises(il.UnsupportedError, match="rfft"):
        jitted(array.from_array(x, (6, 4)))
    with pytest.raises(il.DTypeError, match="complex"):
        il.jit(lambda x: x * 1j)(array.from_array(x))


@pytest.mark.parametrize(
    ("function", "error", "text"),
    [
        (lambda z: fft.rfft(z), il.DTypeError, "real signal"),
        (lambda z: fft.fft(z, 0), il.ShapeError, "at least one point"),
        (lambda z: fft.irfft(z[:1]), il.ShapeError, "at least one point"),
        (lambda z: fft.fft(z, axis=1), il.ShapeError, "out of range"),
        (lambda z: fft.fft(z, norm="unit"), il.ArgumentError, "norm must be"),
        (lambda z: fft.fftn(z, (2, 2), (0,)), il.ShapeError, "2 lengths for 1 axes"),
        (lambda z: fft.fft(z, 1 << 44), il.ShapeError, "memory"),
    ],
)
def test_refusals(function, error, text):
    with pytest.raises(error, match=text):
        il.jit(function)(draw(4))
