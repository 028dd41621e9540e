"""Random functions in NumPy's own spelling, which therefore run both on arrays and under `jit`.

Values are integers, whose arithmetic wraps and is exact in any order, so results must be equal.
"""

import re

import numpy as np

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
            f"{a}[..., {b} % {a}.shape[-1]] = {b}",
            f"{a}[{b} % {a}.shape[0], ...] += 1",
            f"{a}[...] = {a}[::-1] + 1",
            f"np.add({a}, {b}, out={a})",
            f"np.subtract({b}, 1, out={a})",
        ]
    )


def _namespace(kind):
    def weights(rows, columns):
        return (np.arange(int(rows) * columns).reshape(-1, columns) % 11).astype(kind)

    return {"np": np, "kind": kind, "weights": weights, "Ellipsis": ...}


def random_inputs(random, pattern, kind):
    """`pattern` gives each input's axes as letters; a letter has one size throughout."""
    sizes = {letter: random.choice(SIZES) for letter in "abc"} | {"1": 1}
    generator = np.random.default_rng(random.getrandbits(32))
    return [np.array(generator.integers(0, 100, [sizes[each] for each in axes]), kind) for axes in pattern]


def random_program(random, writes=False):
    """A function, its source, its input pattern and type, and inputs that it is known to accept."""
    kind = random.choice(["int32", "int32", "int32", "int64", "uint8", "int16"])
    first = random.choice(["a", "ab", "ab", "aa", "abc", "abc"])
    pattern = [first, random.choice([first, first, first[-1], first[:-1] + "1", first[::-1]])]
    inputs = random_inputs(random, pattern, kind)
    namespace, lines = _namespace(kind), []
    values = {f"v{number}": each.copy() for number, each in enumerate(inputs)}
    for _ in range(random.randint(1, 9)):
        for _ in range(20):
            name = f"v{len(values)}"
            is_write = writes and random.random() < 0.4
            line = _writing_step(random, values) if is_write else f"{name} = {_pure_step(random, values)}"
            if _is_acceptable(line, namespace, values, None if is_write else name):
                lines.append(line)
                break
    results = [list(values)[-1], *random.sample(list(values), random.choice([0, 0, 1, 2]))]
    source = "def program(v0, v1):\n" + "".join(
        f"    {line}\n" for line in [*lines, f"return {', '.join(results)},"]
    )
    exec(source, namespace)
    return namespace["program"], source, pattern, kind, inputs


def _is_acceptable(line, namespace, values, name):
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
    if name is None:
        return True
    # NumPy's scalars are not views, and take no assignment.
    if not isinstance(scope[name], np.ndarray) or scope[name].size > _MOST_ELEMENTS or scope[name].ndim > 6:
        return False
    if scope[name].size == 0 and len(values) % 4:
        return False
    values[name] = scope[name]
    return True
