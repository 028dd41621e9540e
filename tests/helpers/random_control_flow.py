"""Seeded ONNX models of nested branches and loops that data steers. All is integer, so results are exact."""

import random
from itertools import count

import numpy as np

_CONSTANTS = """<int64 zero = {0}, int64 two = {2}, int64 three = {3}, int64 four = {4}, int64 five = {5},
    int64 prime = {11}, int64[5] table = {7,1,8,2,8}>"""
_TENSOR = "int64[?,3]"


class _Writer:
    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), count()

    def node(self, lines, text):
        lines.append(f"{(name := f'v{next(self.numbers)}')} = {text}")
        return name

    def digit(self, lines, values, base):
        total = self.node(lines, f"ReduceSum<keepdims=0>({self.random.choice(values)})")
        return self.node(lines, f"Mod({total}, {base})")

    def flag(self, lines, values):
        return self.node(lines, f"Greater({self.digit(lines, values, 'three')}, zero)")

    def block(self, values, depth):
        """Its lines, and the tensors that are known at its end."""
        lines, values = [], list(values)
        for _ in range(self.random.randint(1, 2)):
            kinds = [self.arithmetic, *[self.branch, self.lookup, self.loop, self.loop] * bool(depth)]
            values += self.random.choice(kinds)(lines, values, depth - 1)
        return lines, values

    def arithmetic(self, lines, values, _):
        operands = f"{values[-1]}, {self.random.choice(values)}"
        result = self.node(lines, f"{self.random.choice(['Add', 'Mul', 'Sub'])}({operands})")
        return [self.node(lines, f"Mod({self.node(lines, f'Add({result}, five)')}, prime)")]

    def choice(self, lines, flag, cases):
        graphs = []
        for inner, result in cases:
            output = self.node(inner, f"Identity({result})")
            graphs.append(f"g () => ({_TENSOR} {output}) {{ {' '.join(inner)} }}")
        return [self.node(lines, f"If({flag}) <then_branch = {graphs[0]}, else_branch = {graphs[1]}>")]

    def branch(self, lines, values, depth):
        cases = [self.block(values, depth) for _ in range(2)]
        cases = [(inner, self.random.choice(known[-2:])) for inner, known in cases]
        return self.choice(lines, self.flag(lines, values), cases)

    def lookup(self, lines, values, _):
        """Only the branch keeps its index in range."""
        index, inner = self.digit(lines, values, "prime"), []
        result = self.node(inner, f"Add({values[-1]}, {self.node(inner, f'Gather(table, {index})')})")
        return self.choice(
            lines, self.node(lines, f"Less({index}, five)"), [(inner, result), ([], values[0])]
        )

    def loop(self, lines, values, depth):
        tag, width = next(self.numbers), self.random.randint(1, 2)
        steps = self.random.choice(["", "four", "n", None])
        steps = self.digit(lines, values, "four") if steps is None else steps
        starts = self.flag(lines, values) if self.random.random() < 0.5 else "yes"
        states = [f"s{tag}_{number}" for number in range(width)]
        inner, known = self.block([*values, *states], depth)
        going = f"c{tag}" if self.random.random() < 0.3 else self.flag(inner, known[-2:])
        if not steps:
            going = self.node(inner, f"And({going}, {self.node(inner, f'Less(i{tag}, four)')})")
        results = [
            self.node(inner, f"Identity({each})") for each in (going, known[-1], states[0])[: 1 + width]
        ]
        taken, given = (", ".join(f"{_TENSOR} {name}" for name in each) for each in (states, results[1:]))
        body = (
            f"g (int64 i{tag}, bool c{tag}, {taken}) => (bool {results[0]}, {given}) {{ {' '.join(inner)} }}"
        )
        outputs = [f"v{next(self.numbers)}" for _ in states]
        operands = ", ".join([steps or '""', starts, *self.random.choices(values, k=width)])
        lines.append(f"{', '.join(outputs)} = Loop({operands}) <body = {body}>")
        return outputs


def model_text(seed):
    writer = _Writer(seed)
    lines, values = writer.block(["x"], 2)
    if not any("Loop" in line or "If" in line for line in lines):
        values += writer.loop(lines, values, 1)
    return f"""(int64[N,3] x, int64 n) => ({_TENSOR} y, {_TENSOR} z) {_CONSTANTS} {{
        yes = Constant<value = bool {{1}}>() {" ".join(lines)} y = Neg({values[-1]}) z = Sub({values[-2]}, y)
    }}"""


def feeds(seed, count):
    generator = np.random.default_rng(seed)
    for _ in range(count):
        yield {"x": generator.integers(0, 11, (generator.integers(2, 40), 3)), "n": np.array(3)}
