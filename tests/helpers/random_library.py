"""Steps of a random program that call NumPy's further functions. Those on integers here are all exact."""


def library_step(random, values):
    a, b = (random.choice(list(values)[-3:] if random.random() < 0.7 else list(values)) for _ in range(2))
    rank = getattr(values[a], "ndim", 0)
    axis, offset = random.randrange(-1, max(rank, 1)), random.choice([0, 0, 1, -2])
    # Short, so that products of sizes stay small.
    short, mode = f"np.ravel({b})[:{random.randint(1, 7)}]", random.choice(["full", "same", "valid"])

    def one_of(names):
        return "np." + random.choice(names.split())

    return random.choice(
        [
            f"{one_of('hstack vstack dstack column_stack')}([{a}, {random.choice([a, b])}])",
            f"np.append({a}, {b})",
            f"{one_of('atleast_1d atleast_2d atleast_3d fliplr flipud matrix_transpose')}({a})",
            f"np.rot90({a}, {random.randrange(4)})",
            f"np.array_split({a}, 3, {axis})[{random.randrange(3)}]",
            f"{one_of('diag diagonal trace tril triu')}({a}, {offset})",
            f"np.lib.stride_tricks.sliding_window_view({a}, 2, {axis})",
            f"{one_of('outer kron multiply.outer subtract.outer')}({a}, {short})",
            f"{one_of('inner vecdot')}({a}, {a}[..., -1, :])",
            f"np.tensordot({a}, {a}[..., :2], {[[0], [0]]})",
            f"np.linalg.cross({a}[..., :3], {b}[..., -3:])",
            f"np.linalg.matrix_power({a}, {random.randrange(4)})",
            f"{one_of('convolve correlate')}(np.ravel({a}), {short}, '{mode}')",
            f"np.polyval({short}, {a})",
            f"{one_of('ptp nanmax nanmin nansum nancumsum nanargmax')}({a}, axis={axis})",
            f"{one_of('add.reduce maximum.accumulate bitwise_xor.reduce diff')}({a}, axis={axis})",
            f"np.median({a} % 100, axis={axis}).astype(kind)",
            f"np.percentile({a}, [30, 80], axis={axis}, method='lower')",
            f"np.select([{a} > 50, {b} < 20], [{b}, 3], {a})",
            f"np.histogram({a} % 100, {random.choice(['7', '[0, 9, 50]', '10, (5, 95)'])})[0]",
            f"np.digitize({a}, np.sort({short}))",
            f"np.searchsorted(np.sort({b}, axis=None), {a})",
            f"{a} * np.isin({a}, {b})",
            f"np.roll({a}, {random.choice([1, -3, 11])}, axis={axis})",
            f"np.repeat({a}, 2, axis={axis})",
            f"np.pad({a}, (1, 2), '{random.choice(['maximum', 'minimum'])}')",
        ]
    )


def library_write(random, values):
    a, b = (random.choice(list(values)) for _ in range(2))
    return random.choice(
        [
            f"np.fill_diagonal({a}, {random.choice(['5', f'np.copy({b})'])})",
            f"np.copyto({a}, {b} + 1, where={a} > 30)",
            f"np.add({a}, 1, out={a}, where={b} > 30)",
            f"np.add.at({a}, np.ravel({b})[:9] % len({a}), 1)",
        ]
    )
