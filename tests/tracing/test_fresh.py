"""Arrays that a jitted function makes for itself, judged against the plain function."""

import math

import numpy as np
import pytest
import scipy.linalg
import scipy.special

import inloco as il


def assert_same(actual, expected):
    for number, (got, wanted) in enumerate(zip(actual, map(np.asarray, expected), strict=True)):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), number
        assert got.tobytes() == wanted.tobytes(), (number, got, wanted)


def traces_for(function, *calls):
    expected = [function(*arguments) for arguments in calls]
    jitted, before = il.jit(function), il.stats()["traces"]
    for arguments, results in zip(calls, expected, strict=True):
        assert_same(jitted(*arguments), results)
    return il.stats()["traces"] - before


def vectors(*sizes):
    return [(np.random.default_rng(size).normal(size=size),) for size in sizes]


def test_arrays_of_symbolic_sizes_are_filled_in_one_trace():
    def fill(x):
        n = len(x)
        out, total, grid = np.zeros(x.shape), np.empty(n, np.float32), np.full((2, n), 7)
        out[1:-1] = x[2:] - x[:-2]
        total[:] = 1
        total += x
        row = grid[1]
        np.add(row, np.arange(n), out=row)
        wide = np.ones_like(x, shape=(n, 2))
        wide[:, 0] = x
        return out, total, grid, wide, np.eye(n, n + 1, 1) + np.tri(n, n + 1, -1), np.indices((n, 2))

    assert traces_for(fill, *vectors(6, 9, 30)) == 1


def test_arrays_of_fixed_sizes_take_traced_values():
    def make():
        return np.zeros(3)

    @il.jit
    def add_to(target, value):
        target += value

    def fill(x, i):
        first, second, third = make(), make(), np.arange(6.0).reshape(2, 3) * 2
        first[i] = 1
        second[1] = 2
        column = third.T[1]
        column += x[:2]
        rows, columns = np.meshgrid([1.0, 2.0], [3.0, 4.0])
        np.multiply(x[:2], int(second[1]), rows[0])
        inner, filled = np.ones(3), np.empty((2, 2), order="F")
        add_to(inner, x[:3])
        filled.fill(x[0])
        filled.reshape(-1)[0] = 5
        return first, second, third, rows, columns, inner, filled, np.eye(2).dot(x[:2])

    assert traces_for(fill, (np.arange(4.0), 0), (np.arange(5.0) + 1, 2)) == 1


def test_python_may_fill_and_read_an_array_before_a_traced_value_is_written():
    def fill(x):
        table = np.zeros((20, 20))
        for i in range(20):
            for j in range(20):
                table[i, j] = math.sin(i * j) + (i == j) * 9
        inverse = scipy.linalg.inv(table)
        if table.sum() > 0 and table[0, 0] > 0:
            table[0, :3] = x[:3]
        return table, inverse

    assert traces_for(fill, *vectors(3)) == 1
    assert il.jit(fill).compile(np.ones(3)).kernel_count <= 3


def test_tables_of_sizes_keep_numpys_bits_and_functions():
    def tables(x):
        n = len(x)
        looped = np.zeros(n)
        for i in range(n):
            looped[i] = math.sqrt(i)
        angles, grid = np.arange(n) / n, np.linspace(0, 1, n)
        square = np.ones(n)
        square.shape = (n // 2, 2)
        steps = [float(each) for each in np.arange(n)]
        return x * looped, x * np.tan(angles), grid**3, scipy.linalg.toeplitz(np.ones(n)), x * steps, square

    traces_for(tables, *vectors(70))


def test_an_int_argument_is_a_size():
    def make(n, m):
        out = np.ones((n, 2), np.int32)
        out[1:] = np.arange(2, n + 1)[:, None]
        return out, np.arange(n, -1, -2), np.zeros(m)

    assert traces_for(make, *((n, np.int64(n + 1)) for n in (4, 7, 12))) == 1
    assert traces_for(lambda n: (np.ones(n), np.ones(n**2)), (0,), (3,), (3,)) == 2
    with pytest.raises(il.ShapeError, match=r"zeros at test_fresh.py.*negative"):
        il.jit(lambda n: np.zeros(n))(-1)
    with pytest.raises(il.UnsupportedError, match="size depends on an array's values"):
        il.jit(lambda x: np.zeros(x.argmax()))(np.ones(3))


def test_linspace_and_arange_of_run_time_numbers_have_numpys_bits():
    def spaced(a, b, n, x):
        return (
            *np.linspace(a, b, n, retstep=True),
            np.linspace(a, x[0], n, endpoint=False),
            np.linspace(x, 3, n, axis=1),
            np.linspace(a, b, n, dtype=np.int32),
        )

    def stepped(a, b):
        return np.arange(a, b, (b - a) / 6.5), np.arange(a, b, (b - a) / 6.5, dtype=np.float32)

    x, ends = np.float32([0.3, -7]), np.random.default_rng(0).normal(size=(8, 2)).tolist()
    calls = [(a * 9, b, n, x) for (a, b), n in zip(ends, [2, 3, 7, 50, 1, 33, 5, 9], strict=True)]
    assert traces_for(spaced, *calls, (0.0, 5e-324 * 3, 9, x), (2.0, 2.0, 4, x)) == 1
    assert traces_for(stepped, *ends) == 1


def test_lists_of_traced_values_become_arrays_of_numpys_types():
    def listed(x, a):
        nested = np.array([[x[0], 0.1], [a, len(x)]])
        nested[0, 0] += 1
        return (
            nested,
            np.array([x[0], x[1]]),
            np.asarray((x, x * 2)),
            np.array([a, 1], np.int8),
            np.array(a),
            np.sum([x[0], a]),
            np.abs([x, -x]),
        )

    assert traces_for(listed, (np.float32([1.5, 2]), 2.5), (np.float32([3, 2, 1]), 7.0)) == 1


def test_compiled_loops_write_into_new_arrays():
    def looped(x):
        old, new, turns, out = np.eye(2), np.zeros((2, 2)), np.array([3.0, 1.0]), np.empty(len(x))
        for i in il.range(len(x)):
            new[:] = old + 1
            old, new = new, old
            turns.sort()
            turns[0] += 1.5
            own = np.zeros(2)
            own[1] = 2
            own[0] = x[i].item() if own[1] > 0 else 0
            out[i] = own[0] + np.arange(i).sum()
        return old, turns, out

    assert traces_for(looped, *vectors(5, 8)) == 1


def test_complex_arrays_are_filled_too():
    def fill(x):
        sized, fixed, table = np.zeros(len(x), complex), np.ones(2, np.complex64), np.full(len(x), 2j)
        sized[1:] = x[1:] * 1j
        fixed[0] = x[0]
        return (
            sized,
            fixed,
            np.array([sized[1].item(), 1j, (x[0] > 0).item()]),
            np.eye(len(x), dtype=complex),
            x * complex(table[0]),
        )

    traces_for(fill, *vectors(5))


def test_the_first_writes_into_a_new_array_fuse_with_its_fill():
    def bordered(x):
        out = np.zeros((len(x) + 2, 3), np.float32)
        out[1:-1, 0], out[2:, 1], out[0] = x, x * 2, x[:3]
        return (out,)

    assert traces_for(bordered, *vectors(5, 40)) == 1
    assert il.jit(bordered).compile(il.TensorDesc(("n",), "float64")).kernel_count == 1


@pytest.mark.filterwarnings("ignore:divide by zero")
def test_empty_arrays_hold_zeros_and_tables_pass_a_checked_run():
    @il.jit(check_numerics=True)
    def make(x):
        np.full(64, np.nan)
        fixed, sized = np.empty(64), np.empty(x.shape)
        counts = np.arange(len(x))
        return x + fixed, sized * np.where(counts > 0, 1 / counts, 0), np.empty_like(x)

    assert_same(make(np.zeros(64)), [np.zeros(64)] * 3)


def test_a_copy_of_a_captured_array_is_filled_also_in_a_program():
    weights = np.arange(4.0)

    def fill(x):
        out, sized = weights.copy(), np.zeros(x.shape)
        out[:2] = sized[:2] = x[:2]
        return out, sized

    traces_for(fill, *vectors(5))
    program = il.jit(fill).compile(il.TensorDesc(("n",), "float64"))
    assert program.outputs["output_1"].shape == ("n",)
    assert_same(program(np.ones(5)), fill(np.ones(5)))
    assert weights.tolist() == [0, 1, 2, 3]


def test_an_array_that_another_object_holds_is_refused():
    def fill(x):
        out = np.frombuffer(bytearray(16))
        out[:] = x
        return out

    with pytest.raises(il.AliasingError, match=r"test_fresh.py.*belongs to another object"):
        il.jit(fill)(np.ones(2))


def test_pythons_min_and_max_treat_nan_and_zeros_as_python_does():
    def extremes(x, limit):
        return max(x[0], x[1]), min(x[0], x[1], x[2]), max(x), min(x), max(v for v in x[:2]), min(x[2], limit)

    rows = [[np.nan, 1, 2], [1, np.nan, 2], [0.0, -0.0, 0.0], [-0.0, 0.0, np.nan], [-np.inf, np.nan, -np.inf]]
    assert traces_for(extremes, *((np.array(each), 1.5) for each in rows)) == 1


def test_numpys_functions_take_run_time_numbers_alone():
    def numbers(x, a):
        dtype = np.result_type(np.float32, a)
        picked = round(x[1]), round(x[1], 1), x.item(-1)
        return np.zeros(1, dtype), np.where(a > 1, 1, 2), np.clip(a, np.float32(0), 1), *picked

    assert traces_for(numbers, (np.float64([1, 2.56]), 0.1), (np.float64([1, 3.5, 7]), 1.5)) == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda x: np.zeros_like(x.T, shape=(len(x), 2)),
        lambda x: np.full_like(np.ones((4, 6)).T[::2], x[0, 0]),
        lambda x: np.linspace(x[0], 1, 3, axis=1),
    ],
)
def test_a_new_array_that_is_not_by_rows_is_not_taken_for_one(make):
    def write(x):
        made = make(x)
        made.reshape(-1)[0] = 9
        return made

    assert 9 not in write(np.ones((5, 6)))
    with pytest.raises(il.AliasingError, match="a view or a copy"):
        il.jit(write)(np.ones((5, 6)))


@pytest.mark.parametrize(
    ("function", "remedy"),
    [
        (lambda x, n: x if x[0] > 0 else -x, r"np\.where.*il\.cond.*il\.while_loop"),
        (lambda x, n: range(x.argmax()), r"il\.range"),
        (lambda x, n: x.tolist(), "compute with the tensor"),
        (lambda x, n: max(x, -x), r"np\.maximum"),
        (lambda x, n: min(np.uint8(x[0]), 200), r"one type.*np\.minimum"),
        (lambda x, n: np.asarray(x, "float32", copy=False), "copy=False"),
        (lambda x, n: np.asarray(x[::2], order="C", copy=False), "copy=False"),
        (lambda x, n: scipy.special.j0(x), "before or after"),
        (lambda x, n: scipy.linalg.expm(x[:, None] * x), "before or after"),
    ],
)
def test_a_refusal_names_the_line_and_the_remedy(function, remedy):
    with pytest.raises(il.InlocoError, match=rf"test_fresh\.py:\d+.*{remedy}"):
        il.jit(function)(np.ones(5), 2)


def test_a_checked_run_takes_the_step_of_linspace():
    step = il.jit(lambda x: np.linspace(0, x[0], len(x), retstep=True)[1], check_numerics=True)
    assert step(np.full(5, 2.0)) == 0.5
