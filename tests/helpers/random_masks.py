"""Steps of random programs that select by a mask, so that the steps after them meet sizes from data."""


def _mask(random, name):
    """Of the whole value. It may well select nothing, or everything."""
    return f"({name} {random.choice(['% 2 == 0', '% 2 == 0', '% 3 > 0', '> 90', '> 50', '< 0', '>= 0'])})"


def _key(random, values, name):
    """A mask over some of its axes, among slices and ints."""
    rank = values[name].ndim
    first = random.randrange(rank)
    last = random.randint(first + 1, rank)
    corner = ", ".join(":" if first <= axis < last else "0" for axis in range(rank))
    entries = [random.choice([":", ":", "::-1", "1:", "0", "-1"]) for _ in range(rank)]
    entries[first:last] = [_mask(random, f"{name}[{corner}]")]
    return ", ".join(entries[: random.randint(first + 1, len(entries))])


def _operands(random, values):
    names = [name for name, each in values.items() if each.ndim]
    a = random.choice(names[-3:])
    return a, random.choice([name for name in names if values[name].shape == values[a].shape])


def selecting_step(random, values):
    a, b = _operands(random, values)
    key, mask, axis = _key(random, values, b), _mask(random, b), random.randrange(values[a].ndim)
    return random.choice(
        [
            f"{a}[{key}]",
            f"{a}[{key}]",
            f"{a}[{mask}]",
            f"{a}[{key}] * 3 - {b}[{key}]",
            f"({a}[{key}] + 1).sum({random.choice([0, -1])}, dtype=kind, keepdims=True)",
            f"{a}[{key}].{random.choice(['max', 'min'])}(0, keepdims=True)",
            f"{a} + len({a}[{key}]) % 5",
            f"np.nonzero({mask})[{axis}].astype(kind)",
            f"np.argwhere({mask}).astype(kind)",
            f"np.unique({a} % 9, axis={random.choice([None, axis])})",
            f"np.unique({a} // 4, True, True, True)[{random.randrange(4)}].astype(kind)",
            f"np.bincount({a}.ravel() % 20).astype(kind)",
            f"np.repeat({a}.ravel(), {b}.ravel() % 3)",
            f"np.{random.choice(['sort', 'cumsum'])}({a}[{key}], 0).astype(kind)",
        ]
    )


def masked_write(random, values):
    a, b = _operands(random, values)
    key = _key(random, values, b)
    return random.choice(
        [
            f"{a}[{key}] = 7",
            f"{a}[{key}] *= 3",
            f"{a}[{key}] += {b}[{key}] // 2",
            f"{a}[{key}] = {b}[{key}] ^ {a}[{key}].sum(dtype=kind)",
            f"{a}[{key}] = {b}[{key}][::-1]",
            f"{a}[{key}] = {b}[{key}].sum(-1, dtype=kind, keepdims=True)",
            f"{a}[{_mask(random, b)}] = {b}.ravel()[: {a}[{_mask(random, b)}].size].copy()",
        ]
    )
