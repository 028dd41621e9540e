"""Random functions in NumPy's own spelling, which therefore run both on arrays and under `jit`.

Values are integers, whose arithmetic wraps and is exact in any order, so results must be equal.
"""

import re
from types import SimpleNamespace

import numpy as np

from tests.helpers.random_fresh import fresh_step
from tests.helpers.random_library import library_step, library_write
from tests.helpers.random_masks import masked_write, selecting_step

SIZES = (1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 33, 40, 70)
_MOST_ELEMENTS = 60_000


def _axis(random, x):
    return random.randrange(x.ndim)


def _slice(random):
    bound = lambda: random.choice([None, None, None, 0, 1, 2, 3, -1, -2, 6, -9])  # noqa: E731
    return slice(bound(), bound(), random.choice([None, None, None, 2, 3, -1, -2]))


def _key(random, x):
    entries = [random.choice([slice(None), _slice(random), _slice(random), 0, -1]) for _ in range(x.ndim)]
    return (*entries[: random.randint(0, x.ndim)], ...)


def _pure_step(random, values):
    """Source text for one new value, from the names in `values`."""
    a, b, c = (random.choice(list(values)[-4:] if random.random() < 0.7 else list(values)) for _ in range(3))
    x = values[a]
    axis = _axis(random, x) if x.ndim else 0
    widths = tuple((random.choice([0, 0, 1, 3, 9]), random.choice([0, 0, 1, 2, 11])) for _ in range(x.ndim))
    mode = random.choice(["constant", "edge", "reflect", "symmetric", "wrap"])
    reduction = random.choice(["sum({}, dtype=kind, ", "max({}, ", "min({}, "])
    axes = tuple(random.sample(range(x.ndim), random.randint(min(1, x.ndim), x.ndim)))
    columns = random.choice(SIZES)
    return random.choice(
        [
            f"{a} {random.choice('+-*^&|')} {b}",
            f"{a} {random.choice('+-*^')} {b}",
            f"{a} * {random.randint(2, 9)} + 1",
            f"{a} // 3 + {b} % 5",
            f"np.maximum({a}, {b})",
            f"np.where({a} > {b}, {c}, {a})",
            f"{a}.astype('int8').astype(kind)",
            f"{a}[{_key(random, x)}]",
            f"{a}[{_key(random, x)}]",
            f"np.transpose({a}, {tuple(random.sample(range(x.ndim), x.ndim))})",
            f"np.expand_dims({a}, {random.randint(0, x.ndim)})",
            f"np.flip({a}, {axis})",
            f"{a}.reshape(-1, {a}.shape[-1]).copy()",
            f"{a}.reshape({a}.shape[0], -1).copy()",
            f"{a}.reshape({a}.shape[::-1]).copy()",
            f"{a}.reshape(*{a}.shape[:-1], -1, {random.choice([2, 4, 8])}).copy()",
            f"np.tile({a}, {random.choice([(2,), (2, 1), (1, 3)])})",
            f"np.pad({a}, {widths}, mode='{mode}')",
            f"np.concatenate([{a}, {b}], {axis})",
            f"np.concatenate([{a}, {a} + 1, {b}, {a}, {b} * 2], {axis})",
            f"np.stack([{a}, {b}, {a} - {b}], -1)",
            f"np.{reduction.format(a)}axis={axes}, keepdims={random.random() < 0.5})",
            f"{a} - np.{reduction.format(a)}axis={axis}, keepdims=True)",
            f"({a} % 7) * np.sum({b} // 3, axis=-1, keepdims=True, dtype=kind)",
            f"np.argmax({a}, {axis}).astype(kind)",
            f"np.take({a}, {b} % {a}.shape[{axis}], {axis})",
            f"np.take({a}, [0, -1, 0], {axis})",
            f"{a} @ {b}",
            f"{a} @ np.swapaxes({b}, -1, -2)",
            f"{a} @ weights({a}.shape[-1], {columns}) + weights(1, {columns})[0]",
        ]
    )


def _writing_step(random, values):
    a, b = (random.choice(list(values)) for _ in range(2))
    key, other = _key(random, values[a]), _key(random, values[b])
    return random.choice(
        [
            f"{a}[{key}] = {b}[{other}]",
            f"{a}[{key}] = {b}",
            f"{a}[{key}] = {random.randint(0, 9)}",
            f"{a}[{key}] += {b}[{other}]",
            f"{a}[{key}] *= 3",
            f"{a}[1:] = {a}[:-1]",
            f"{a}[::-1] = {a}",
            f"{a}[[0, -1, 0]] = {b}[[-1, 0, -1]] + 1",
            # Where places repeat, NumPy's result depends on the layout.
            f"{a}[..., ({b} % {a}.shape[-1]).copy()] = {b}.copy()",
            f"{a}[{b} % {a}.shape[0], ...] += 1",
            f"{a}[...] = {a}[::-1] + 1",
            f"np.add({a}, {b}, out={a})",
            f"np.subtract({b}, 1, out={a})",
        ]
    )


def _everyday_step(random, values):
    """A value that may be a scalar, an alias, a view or a copy, or come from outside."""
    a, b = (random.choice(list(values)[-3:] if random.random() < 0.7 else list(values)) for _ in range(2))
    rank = np.ndim(values[a])
    letters = "ijklmn"[:rank]
    index = random.choice(["0", "-1", "i", "i", "n", "np.int64(-1)", "state.place", f"{b}.min() % 2 - 1"])
    outside = random.choice(
        ["GAIN", "state.gain", "state.items['offset']", "TABLE", "state.rows", "gained(i)"]
    )
    order = random.choice("CFKK")
    return random.choice(
        [
            a,
            f"{a}[{index}]",
            f"{a}[{index}]",
            f"{a}[..., {index}]",
            f"{a}[{', '.join([index] * rank)},]" if rank else f"{a}[()]",
            f"{a}.{random.choice(['sum', 'max', 'min'])}()",
            f"{a}.T",
            f"{a}.T * 3",
            f"{a}[:, [0, -1]]",
            f"{a}.reshape(-1)",
            f"{a}.reshape(-1)",
            f"{a}.reshape({a}.shape[0], -1)",
            f"{a}.reshape(-1, {a}.shape[-1])",
            f"{a}.reshape({a}.shape[::-1])",
            f"{a}.ravel()",
            f"{a}.ravel()",
            f"{a}.flatten()",
            f"{a}.copy()",
            f"np.copy({a}, order='{order}')",
            f"{a}.astype(kind, order='{order}', copy={random.random() < 0.5})",
            f"np.{random.choice(['asarray', 'array', 'ascontiguousarray', 'squeeze', 'zeros_like'])}({a})",
            f"np.{random.choice(['sort', 'cumsum'])}({a}[None], axis=-1)[0]",
            f"np.einsum('{letters}->{''.join(random.sample(letters, rank))}', {a})",
            f"np.einsum('ii->i', {a})",
            f"np.split({a}, [1])[{random.randrange(2)}]",
            f"{a} * ({a}.size * np.int64(100))",
            f"{a} + 1 if isinstance({a}, np.ndarray) else {a} * 2",
            f"{a} * 2 if np.isscalar({a}) else {a} + n",
            f"{a} {random.choice('+-*')} {outside}",
            f"{a} {random.choice('+-*')} {outside}",
            f"gained({a})",
            random.choice(["TABLE", "state.rows", "TABLE * 2", "state.rows.T", "i", "i + n"]),
        ]
    )


def _augmenting_step(random, values):
    a, b = (random.choice(list(values)[-3:] if random.random() < 0.7 else list(values)) for _ in range(2))
    target = random.choice([a, a, a, f"{a}[i]", f"{a}[0]", f"{a}[n][0]", f"{a}[...]"])
    operand = random.choice([b, b, "3", "GAIN", f"{b}.max()"])
    return f"{target} {random.choice('+-*^')}= {operand}"


_HELPERS = """
def weights(rows, columns):
    return (np.arange(int(rows) * columns).reshape(-1, columns) % 11).astype(kind)

def gained(x):
    return x * state.gain + GAIN
"""


def namespace_of(kind, source=""):
    state = SimpleNamespace(items={})
    namespace = {"np": np, "kind": kind, "state": state}
    exec(_HELPERS + source, namespace)
    return namespace


def set_surroundings(random, namespace, table, rows):
    """Gives the arguments `i` and `n`, and new values to all that a program may capture."""
    state, number = namespace["state"], random.choice([int, int, np.dtype(namespace["kind"]).type])
    namespace.update(GAIN=random.randint(2, 4), TABLE=table)
    state.gain, state.items["offset"], state.rows = number(random.randint(2, 4)), random.randint(1, 2), rows
    state.place = np.int64(random.choice([0, -1]))
    return np.int64(random.choice([0, -1])), random.choice([0, -1])


def random_inputs(random, pattern, kind):
    """`pattern` gives each input's axes as letters; a letter has one size throughout."""
    sizes = {letter: random.choice(SIZES) for letter in "abc"} | {"1": 1}
    generator = np.random.default_rng(random.getrandbits(32))
    return [np.array(generator.integers(0, 100, [sizes[each] for each in axes]), kind) for axes in pattern]


def random_program(
    random, writes=False, is_everyday=False, is_fresh=False, uses_library=False, has_masks=False
):
    """A function, its source, its input pattern and type, and inputs that it is known to accept.

    An everyday one takes `i` and `n` too, and captures its last two inputs: see `set_surroundings`.
    """
    kind = random.choice(["int32", "int32", "int32", "int64", "uint8", "int16"])
    first = random.choice(["a", "ab", "ab", "aa", "abc", "abc"])
    pattern = [first, random.choice([first, first, first[-1], first[:-1] + "1", first[::-1]])]
    pattern += [first[-1], first] * is_everyday
    inputs = random_inputs(random, pattern, kind)
    namespace, lines = namespace_of(kind), []
    values = {f"v{number}": each.copy() for number, each in enumerate(inputs[:2])}
    if is_everyday:
        namespace["i"], namespace["n"] = set_surroundings(
            random, namespace, *(each.copy() for each in inputs[2:])
        )
    for _ in range(random.randint(1, 9)):
        for _ in range(20):
            name = f"v{len(values)}"
            is_write = writes and random.random() < 0.4
            steps = (
                (_augmenting_step, _everyday_step)
                if is_everyday and random.random() < 0.7
                else (_writing_step, _pure_step)
            )
            if is_fresh and (len(values) == 2 or random.random() < 0.4):
                steps = steps[0], fresh_step
            if uses_library and random.random() < 0.5:
                steps = library_write, library_step
            if has_masks and (len(values) == 2 or random.random() < 0.4):
                steps = masked_write, selecting_step
            line = steps[0](random, values) if is_write else f"{name} = {steps[1](random, values)}"
            if _is_acceptable(line, namespace, values, None if is_write else name, is_everyday):
                lines.append(line)
                break
    results = [list(values)[-1], *random.sample(list(values), random.choice([0, 0, 1, 2]))]
    source = f"def program(v0, v1{', i, n' * is_everyday}):\n" + "".join(
        f"    {line}\n" for line in [*lines, f"return {', '.join(results)},"]
    )
    return namespace_of(kind, source)["program"], source, pattern, kind, inputs


def _is_acceptable(line, namespace, values, name, takes_scalars):
    # A product or a gather of two large values could take long before it is found too large.
    if sum(each.size > 5000 for key, each in values.items() if key in line) and re.search(
        r"take|@|% v", line
    ):
        return False
    # NumPy lets a few functions take an axis that an array of rank 0 does not have.
    if re.search("take|arg|axis=-?[0-9]", line) and any(
        each.ndim == 0 for key, each in values.items() if key in line
    ):
        return False
    scope = namespace | values
    try:
        with np.errstate(all="ignore"):
            exec(line, scope)
    except (ValueError, IndexError, TypeError, OverflowError, MemoryError):
        return False
    changed = {key: scope[key] for key in [*values, *filter(None, [name])]}
    # Floats would not be exact.
    if not all(
        isinstance(each, np.ndarray | np.generic) and each.dtype.kind in "iu" for each in changed.values()
    ):
        return False
    if name is not None:
        new = scope[name]
        if not (takes_scalars or isinstance(new, np.ndarray)) or new.size > _MOST_ELEMENTS or new.ndim > 6:
            return False
        if new.size == 0 and len(values) % 4:
            return False
    values.update(changed)
    return True
