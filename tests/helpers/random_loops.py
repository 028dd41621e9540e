"""Random functions with compiled loops and branches, as text. Their values are whole, and so exact."""

import random

import numpy as np

import inloco as il

VECTORS = ("x", "y", "u", "v", "flipped", "row")
HEAD = """
def function(a, x, y, m):
    n = len(x)
    u, v, flipped, row = x.copy(), y * 2, y[::-1], a[0]
    s, k, box = 0, 0, {"s": x[0], "k": 1}
"""


class Writer:
    def __init__(self, seed):
        self.random, self.names = random.Random(seed), 0
        # A function with closures keeps its variables in cells, and many with aliases are refused.
        self.has_closures, self.rebinds = self.random.random() < 0.6, self.random.random() < 0.6

    def pick(self, *choices):
        return self.random.choice(choices)

    def number(self, indices):
        """A Python int, which may be out of range as an index."""
        i, j = (self.pick(*indices, *indices, "k", "m", "1") for _ in range(2))
        return self.pick(
            *[i] * 3,
            *(
                f"{i} + 1",
                f"{i} - 2",
                f"n - {i}",
                f"{i} + {j}",
                f"{i} - {j}",
                f"{i} // 2",
                f"2 * {i}",
                f"-{i}",
            ),
            *(
                f"min({i} + 2, n)",
                f"max({i} - 1, 0)",
                f"abs({i} - {j})",
                f"{i} * {j} % 3",
                "int(x[0]) % 5 - 1",
            ),
        )

    def index(self, indices):
        i = self.pick(*indices, "0")
        return self.pick(*[i] * 4, f"{i} - 1", f"n - 1 - {i}", *[f"({self.number(indices)}) % n"] * 3)

    def window(self, indices):
        low, high = self.number(indices), self.number(indices)
        return self.pick(f":{high}", f"{low}:", f"{low}:{high}", f"{low}::2", f"{high}:{low}:-1", "1:-1")

    def scalar(self, indices):
        one, other, i, j = self.pick(*VECTORS), self.pick(*VECTORS), self.index(indices), self.index(indices)
        window = self.window(indices)
        return self.pick(
            *(f"{one}[{i}]", f"a[{i}, {j}]", f"{one}[{i}] * ({self.number(indices)})", f"{one}[{i}] + s"),
            *(
                f"{one}[{window}].sum()",
                f"a[{i}, {window}] @ {one}[{window}]",
                f"max({one}[{i}], {other}[{j}])",
            ),
            *(
                f"np.where({self.flag(indices)}, {one}[{i}], 3)[()]",
                f"{one}[int({other}[{i}]) % n]",
                "box['s']",
            ),
        )

    def vector(self, indices):
        one, other = self.pick(*VECTORS), self.pick(*VECTORS)
        operand = self.pick(other, f"{other}[::-1]", f"a[:, {self.index(indices)}]", self.scalar(indices))
        return f"({one} + {operand}) % 97"

    def flag(self, indices):
        i, j = self.number(indices), self.pick(*indices, "k")
        return self.pick(
            f"{i} == {j}", f"{j} % 2 == 0", f"{i} < {j}", *[f"{self.pick(*VECTORS)}[0] % 3 > 0"] * 2
        )

    def assignment(self, indices):
        one, other = self.random.sample(VECTORS, 2)
        i, j, window = self.index(indices), self.index(indices), self.window(indices)
        scalar, vector = f"({self.scalar(indices)}) % 97", self.vector(indices)
        name = self.pick("x", "u", "v")
        writes = [
            *(f"{one}[{i}] = {scalar}", f"a[{i}, {j}] += {scalar}", f"{one}[{window}] += {scalar}"),
            *(f"{one}[{window}] = {other}[{window}] + 1", f"a[{i}] = {vector}", f"{one} += {scalar}"),
            *(f"s += {scalar}", f"s = {scalar}", "k += 1", f"k = (k + {self.number(indices)}) % n"),
            *(f"box['s'] = {scalar}", "box['k'] += k"),
        ]
        rebindings = [
            *[f"{name} = {vector}", "u, v = v, u", "x, y = y, x"] * 2,
            *(f"u, v = {vector}, u", "u, v, x = v, x, u", f"row = a[{i}]", f"{name} = {other}"),
        ]
        return [self.pick(*(rebindings if self.rebinds and self.random.random() < 0.3 else writes))]

    def block(self, indices, depth, count=None):
        kinds = [self.assignment] * 4 + [self.loop] * 2 * (depth < 3)
        kinds += [self.branch, self.repetition] * (self.has_closures and depth < 3)
        chosen = (self.pick(*kinds) for _ in range(count or self.random.randint(1, 3 - (depth > 1))))
        lines = (each(indices) if each == self.assignment else each(indices, depth + 1) for each in chosen)
        return [f"    {line}" for part in lines for line in part]

    def name(self, letter):
        self.names += 1
        return f"{letter}{self.names}"

    def loop(self, indices, depth):
        index, outer = self.name("i"), self.pick(*indices, "1")
        bounds = self.pick(
            *("n", "n", "1, n", "n - 1, -1, -1", "0, n, 2", "m", outer, f"{outer} + 1, n", f"{outer}, 0, -2"),
            *(
                f"{outer}, min({outer} + 2, n)",
                "int(x[0]) % n",
                "np.int64(x[0]) % 2, np.int64(y[0]) % (n + 1)",
                "k % n",
                "0, n, k % 3 + 1",
            ),
        )
        items = self.pick(*["il.range({})"] * 5, "reversed(il.range({}))").format(bounds)
        return [f"for {index} in {items}:", *self.block([*indices, index], depth)]

    def closure(self, parameters, indices, depth, result):
        name = self.name("f")
        head = [f"def {name}({parameters}):", f"    nonlocal s, k, {', '.join(VECTORS)}"]
        return name, [*head, *self.block(indices, depth), f"    return {result}"]

    def branch(self, indices, depth):
        target, result = self.pick(("_", lambda _: None), ("s", self.scalar), ("u[:]", self.vector))
        (first, one), (second, other) = (
            self.closure("", indices, depth + 1, result(indices)) for _ in range(2)
        )
        return [*one, *other, f"{target} = il.cond({self.flag(indices)}, {first}, {second})"]

    def repetition(self, indices, depth):
        turn = self.name("t")
        name, lines = self.closure(turn, [*indices, turn], depth, f"{turn} + 1")
        condition = self.pick("t < n", "t < min(m, n)", "(t < n) & (x[0] % 4 > 0)")
        return [*lines, f"k = il.while_loop(lambda t: {condition}, {name}, 0)"]


def random_function(seed):
    """Gives it, and its text."""
    writer = Writer(seed)
    loop = [f"    {line}" for line in writer.loop([], 1)]
    lines = [*writer.block([], 3, 1), *loop, *writer.block([], 2)]
    results = writer.random.sample(["u + 0", "v + 0", "x + 0", "row + 0", "s", "k", "box['s'], box['k']"], 4)
    text = HEAD + "\n".join([*lines, f"    return {', '.join(results)}"])
    namespace = {"np": np, "il": il}
    exec(compile(text, f"<seed {seed}>", "exec"), namespace)
    return namespace["function"], text


def random_arguments(seed, size, turns):
    generator, dtype = np.random.default_rng(seed), (np.int64, np.float64)[seed % 2]
    return [*(generator.integers(0, 97, shape).astype(dtype) for shape in ((size, size), size, size)), turns]
