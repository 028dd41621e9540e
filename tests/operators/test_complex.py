"""Complex numbers, against NumPy."""

import cmath
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import inloco as il
from tests.helpers.environment import seeds

TYPES = ("complex64", "complex128")


def draw(*shape, dtype="complex128", seed=0):
    return (np.random.default_rng(seed).normal(size=(*shape, 2)) @ [1, 1j]).astype(dtype)


def agree(function, *arguments, jitted=None):
    """In the results, and in what is written to the arguments."""
    copies = [each.copy("K") if isinstance(each, np.ndarray) else each for each in arguments]
    with np.errstate(all="ignore"):
        wanted = function(*copies)
    found = (jitted or il.jit(function))(*arguments)
    wanted, found = (each if isinstance(each, tuple) else (each,) for each in (wanted, found))
    for number, (ours, theirs) in enumerate(zip((*found, *arguments), (*wanted, *copies), strict=True)):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), number
        if theirs.dtype.kind in "fc":
            step = 64 * np.finfo(theirs.dtype).eps
            assert_allclose(ours, theirs, step, step, err_msg=str(number))
        else:
            assert_array_equal(ours, theirs, str(number))


def edge_values(dtype):
    facts = np.finfo(dtype)
    sizes = [0, facts.smallest_subnormal, facts.tiny, 1e-20, 1e-5, 0.6, 0.8, 1, 2, 30, 1e19, facts.max / 4]
    parts = np.array([*sizes, np.log(facts.max) + 0.2, np.inf, np.nan], facts.dtype)
    parts = np.concatenate([parts, -parts])
    grid = np.stack(np.meshgrid(parts, parts), -1).reshape(-1, 2).view(dtype)[:, 0]
    return np.concatenate([grid, draw(200, dtype=dtype) * 3])


def assert_near(found, wanted, operands, steps):
    """Within so many rounding steps of the result's size; and not finite wherever NumPy's is not."""
    assert found.dtype == wanted.dtype
    facts = np.finfo(wanted.dtype)
    with np.errstate(all="ignore"):
        size = np.maximum(abs(wanted.real), abs(wanted.imag))
        is_near = abs(found - wanted) <= steps * (facts.eps * size + facts.smallest_subnormal)
    is_right = np.where(np.isfinite(wanted), is_near, ~np.isfinite(found))
    assert is_right.all(), list(zip(operands[~is_right], found[~is_right], wanted[~is_right], strict=True))[
        :5
    ]


INVERSES = "arcsin arccos arctan arcsinh arccosh arctanh"
FUNCTIONS = "absolute sqrt exp log log2 log10 sin cos tan sinh cosh tanh angle sign"


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("name", [*FUNCTIONS.split(), *INVERSES.split()])
def test_functions_on_edge_values(name, dtype):
    z, function = edge_values(dtype), getattr(np, name)
    with np.errstate(all="ignore"):
        wanted = function(z)
        # NumPy's own rounds twice below the normal numbers.
        kept = abs(z) >= np.finfo(dtype).tiny if name == "sign" else slice(None)
    assert_near(il.jit(function)(z)[kept], wanted[kept], z[kept], 8)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", TYPES)
def test_division_has_numpys_values_also_at_the_ends_of_the_range(dtype):
    z = edge_values(dtype)
    a, b = z[:, None], z[::7]
    with np.errstate(all="ignore"):
        wanted = a / b
    assert_near(il.divide(a, b), wanted, np.broadcast_to(a, wanted.shape), 4)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "source",
    [
        "z * w - x / z + k, x + 1j * x, k * 2j, z * np.float64(2), z + np.complex64(1j), 2.5 - z",
        "z.real, z.imag, x.real, x.imag, z.conj(), np.conj(x), np.angle(x, deg=True), -z, np.square(z)",
        "z == w, z != z.conj(), np.isnan(z), np.isfinite(z), np.isinf(z), z.astype(bool), x == 1j, "
        "np.full_like(z, 2j), np.zeros_like(x, complex), np.asarray(x, 'D'), "
        "np.where(x > 0, z, 1), z.astype(complex), k.astype('F'), x.astype('e') * 1j, np.round(z, 1)",
        "np.exp2(z), np.expm1(z), np.log1p(z), np.exp(2j * np.pi * np.arange(len(x)) / len(x))",
    ],
)
def test_arithmetic_and_promotion(source):
    z = draw(37, dtype="complex64")
    agree(eval(f"lambda z, w, x, k: ({source})"), z, z[::-1] * 1, z.real - 1, np.arange(37, dtype="int8"))


@pytest.mark.sweep
@pytest.mark.parametrize("source", ["z**2, z**5, z**-3, z**0, z**0.5", "z**1.5", "z**n", "z**w"])
def test_powers(source):
    z, w = np.append(draw(20), [0, 0, 1j]), np.append(draw(20, seed=1), [0, 2.5, 2])
    agree(eval(f"lambda z, w, n: ({source})"), z, w, 4)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "source",
    [
        "z.sum(), z.mean(0), z.var(1, ddof=1), z.std(), z.cumsum(1), x.sum(dtype=complex), z.any(0)",
        "z @ z.T, x @ z.T, z[0].dot(z[1]), np.einsum('ij,kj,k->i', z, x, z[:, 0])",
        "z.prod(1), np.prod(z[:1], keepdims=True), z[:3].cumprod(0)",
        "z.T.reshape(-1), z[::-1, 1], z[1, 2], np.flip(z, 0)[None], np.split(z, [2], 1)[1], z[:0]",
        "np.stack([z, x]), np.pad(z, 1, constant_values=2j), np.tile(z, 2), z[x.argmax(0)]",
        "np.roll(z, 2, 1), np.repeat(z, 2, 0), np.tril(z), np.diag(z), np.diag(z[0], 1), np.rot90(z), z.mT",
        "np.tensordot(z, z, 1), *np.meshgrid(z[0], x[0]), np.add.reduce(z), np.multiply.outer(z[0], x[0])",
        "np.vdot(z, z.T), np.vecdot(z, z[0]), np.vecmat(z[0], z), np.matvec(z, z[0]), z @ x, z[0] @ z",
        "np.diff(z, prepend=1), np.gradient(z, axis=0), np.trapezoid(z), np.interp(x, np.arange(5), z[0])",
        "z.var(where=x > 0), z.mean(where=x > 0), z.sum(where=x > 0, initial=1j), np.sinc(z)",
        "np.zeros(z.shape, complex) + z, np.full(len(z), z[0, 0]), np.array([z[0, 0], 2j])",
        "z[x > 0], z[abs(z) > 1].sum(), z[x[0] > 0].conj(), np.count_nonzero(z), np.nonzero(z * (x > 0))[1]",
    ],
)
def test_numpys_other_functions(source):
    agree(eval(f"lambda z, x: ({source})"), draw(5, 5), draw(5, 5, seed=1).real.copy())


def filling(z, c):
    out, fixed = np.zeros(z.shape, complex), np.ones((4, 2), "complex64")
    out[1:] = z[:-1]
    out.real[0] = 2
    fixed[1, 0] = z[0, 0]
    np.add.at(out, np.array([0, 0]), c[:2])
    np.fill_diagonal(out, 1j)
    return out, fixed


def escaping(z, c):
    for _ in range(2):
        inside = abs(z) < 1.5
        z[inside] = z[inside] ** 2 + c[inside]
    return z


def iterating(z, c):
    total = 0j
    for row in il.range(1, len(z)):
        z[row] = z[row - 1] * 0.5j + c[row]
        total += z[row, 0]
    return total


@pytest.mark.sweep
@pytest.mark.parametrize("function", [filling, escaping, iterating])
def test_fresh_arrays_masks_and_loops(function):
    agree(function, draw(6, 7), draw(6, 7, seed=1))


STATEMENTS = (
    *("a = a * b + c", "b = np.where(a.real > 0, b.conj(), c.T)", "c = c / (2 + abs(a))", "a = a.T"),
    *("a[1:] = b[:-1]", "b *= 0.5j", "c.imag += a.real", "b = a[::-1]", "a[0] = c[:, 1]", "c = c.real * 1j"),
    *("b = b - b.mean(0)", "c = a @ b / 8", "a.real[2] = b.imag[0]", "a, b, c = b, c, a", "b[:, 0] += a[1]"),
)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", seeds(4))
def test_random_programs(seed):
    lines, namespace = np.random.default_rng(seed).choice(STATEMENTS, 7), {"np": np}
    exec("def function(a, b, c):\n    " + "\n    ".join([*lines, "return a + 0, b - c"]), namespace)
    agree(namespace["function"], *(draw(9, 9, seed=each) for each in range(3)))


def test_sparse_matrices_and_containers():
    dense, z = np.triu(draw(6, 6)), draw(6, 2, seed=1)
    jitted = il.jit(lambda a, given: {"product": il.sparse.matmul(a * 2j, given["z"], adjoint_a=True)})
    found = jitted(il.sparse.CSRMatrix.from_dense(dense), {"z": z})
    assert_allclose(found["product"], (dense * 2j).conj().T @ z, 1e-14)


@pytest.mark.sweep
@pytest.mark.parametrize("layout", [lambda z: z, lambda z: z.T, lambda z: z[::-1, ::2]])
def test_writes_reach_the_caller_through_views_and_parts(layout):
    def function(z, w, at):
        w[1:] = z[:-1] * 1j
        row, real = z[0], z.real
        row *= row
        real[1] += 1
        z.imag[2] = z.real[1]
        z[at, 0] = 3
        z[abs(z) > 2] = 1j
        z.imag = z.imag * 2
        z.real.ravel()[0] = 5
        z.ravel()[1] = 7j
        return row, z

    z, w, at = layout(draw(6, 12)), layout(draw(6, 12, seed=1)), np.array([4, 3])
    wanted = layout(draw(6, 12)), layout(draw(6, 12, seed=1))
    row, _ = function(*wanted, at)
    results = il.jit(function)(z, w, at)
    assert results[1] is z
    for ours, theirs in zip((z, w, results[0]), (*wanted, row), strict=True):
        assert_allclose(ours, theirs, 1e-14)


def test_real_pairs_stay_real_when_a_complex_array_is_made_of_them():
    def function(x):
        z, doubled = np.empty(len(x), complex), x * 2
        z.real, z.imag = doubled[:, 0], doubled[:, 1]
        return z, doubled

    agree(function, draw(5, 2).real.copy())


def test_methods_that_give_no_copy():
    def function(z, x):
        z.view()[0] = x.conj()[0] = 5
        return (x > 0).conj(), complex(z[1])

    agree(function, draw(3), np.zeros(3))
    with pytest.raises(il.UnsupportedError, match=r"use \.real and \.imag"):
        il.jit(lambda z: z.view(float))(draw(3))


def test_the_sign_of_a_fixed_numbers_zero_picks_the_side_of_a_cut():
    jitted = il.jit(lambda x, c: x * cmath.sqrt(c).imag, static="c")
    assert [jitted(np.ones(1), complex(-1, zero))[0] for zero in (0.0, -0.0)] == [1, -1]


def test_writing_a_slice_leaves_the_rest_alone():
    def function(z):
        z[3] = 1j

    program = il.jit(function).compile(il.TensorDesc((1000,), "complex64"))
    z = np.zeros(1000, "complex64")
    binding = program.bind(z)
    binding.dispatch()
    assert (z.sum(), z[3], program.kernel_count, binding.scratch_bytes) == (1j, 1j, 1, 0)


def test_out():
    z, jitted = draw(40), il.jit(lambda z: z * z[::-1])
    wanted = z * z[::-1]
    for out in (np.empty(40, "complex64"), np.empty(80, complex)[::2], z):
        assert jitted(z, out=out) is out
        assert_allclose(out, wanted, 1e-6)
    assert_array_equal(il.jit(lambda x: -x)(np.ones(40), out=z), -1)
    assert_array_equal(il.multiply(z, 2j, out=z), -2j)
    assert_array_equal(il.add(z.imag, 1, out=z), -1)
    with pytest.raises(il.DTypeError, match="complex128 result cannot be written"):
        jitted(z, out=np.empty(40))


def test_numbers_and_captured_arrays_are_read_in_each_call():
    state = {"table": draw(9), "shift": 1j}

    def function(x, c, t):
        return x * c + state["table"] * c.conjugate() + state["shift"], x * cmath.exp(1j * t) - c.imag

    jitted, x = il.jit(function), draw(9).real
    for step in range(4):
        state.update(table=draw(9, seed=step), shift=step * 2j + 1)
        traces = il.stats()["traces"]
        agree(function, x, complex(step, 2), step / 3, jitted=jitted)
    assert il.stats()["traces"] == traces
    agree(function, x, np.complex64(2 - 1j), 0.5, jitted=jitted)


def test_programs_and_their_pickles():
    table = draw(3)
    program = il.jit(lambda z, c: z * table + c).compile(il.TensorDesc(("n", 3), "complex64"), 1j)
    assert program.outputs["output"] == il.TensorDesc(("n", 3), "complex128")
    cloudpickle = pytest.importorskip("cloudpickle")
    z = draw(5, 3, dtype="complex64")
    assert_allclose(pickle.loads(cloudpickle.dumps(program))(z, 2 - 1j), z * table + (2 - 1j), 1e-14)


@pytest.mark.cpu_only
def test_results_keep_the_order_of_their_operands():
    assert il.jit(lambda z: z * 2j)(draw(6, 7).T).flags.f_contiguous


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("function", "good", "bad", "blamed"),
    [
        (lambda z: 1e300 / z, 1e300 + 1e300j, 1e-300j, "divide"),
        (lambda z: abs(z), 1e300 + 1e300j, 1.5e308 + 1.5e308j, "absolute"),
        (lambda z: np.log(z), 1e-320, 0, "log"),
        (lambda z: np.hypot(z.real, z.imag), 1e300j, 1.5e308 + 1.5e308j, "hypot"),
        (lambda z: z**-1.5, 2j, 0, "power"),
        (lambda z: np.sign(z) * z.real * 1e9, 0, 1e300, "multiply"),
    ],
    ids=["divide", "absolute", "log", "hypot", "power", "sign"],
)
def test_a_checked_run_blames_the_operator_and_none_of_its_steps(function, good, bad, blamed):
    jitted = il.jit(function, check_numerics=True)
    agree(function, np.array([1j, good]), jitted=jitted)
    with pytest.raises(il.NumericsError, match=rf"{blamed} at test_complex\.py"):
        jitted(np.array([1j, bad]))


@pytest.mark.parametrize(
    "function",
    [
        lambda z, x: z.max(),
        lambda z, x: z < x,
        lambda z, x: np.floor(z),
        lambda z, x: np.fabs(z),
        lambda z, x: np.sort(z),
        lambda z, x: il.softmax(z),
        lambda z, x: il.leaky_relu(x, 1j),
        lambda z, x: x % 1j,
        lambda z, x: x[z],
        lambda z, x: x.__setitem__(0, z[0]),
        lambda z, x: x.__iadd__(z),
        lambda z, x: z.sum(dtype=float),
    ],
)
def test_nothing_is_computed_on_one_part(function):
    with pytest.raises(il.DTypeError, match="complex"):
        il.jit(function)(draw(5), np.ones(5))


def test_a_cast_to_a_real_type_warns_as_numpys_does():
    with pytest.warns(np.exceptions.ComplexWarning):
        assert il.cast(np.array([1.5 + 2j]), "float32").tolist() == [1.5]


def test_a_variable_is_real():
    with pytest.raises(il.DTypeError, match=r"Variable at .*complex128"):
        il.Variable(draw(3))
