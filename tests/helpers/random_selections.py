"""Seeded ONNX models that filter, suppress, sort, slice and join boxes, as detectors do at their end."""

import random
from itertools import count

import numpy as np

SIGNATURE = "(float[N,4] boxes, float[N] scores) => (float[?,4] picked, float[?] ranks, int64[2] shape)"
_CONSTANTS = """<int64[1] first = {0}, int64[1] second = {1}, int64[1] rest = {-1}, int64[2] front = {0, 1},
    int64[2] rows = {-1, 4}, int64[3] image = {1, -1, 4}, int64 zero = {0}, int64 one = {1}, int64 two = {2},
    float half = {0.5}, float[4,4] mixing = {1,0,0,0, 0,1,0,0, 1,0,1,0, 0,1,0,1}>"""


class _Writer:
    """Each step takes boxes and their scores to others."""

    def __init__(self, seed):
        self.random, self.numbers, self.lines = random.Random(seed), count(), []

    def node(self, text, outputs=1):
        names = [f"v{next(self.numbers)}" for _ in range(outputs)]
        self.lines.append(f"{', '.join(names)} = {text}")
        return names[0] if outputs == 1 else names

    def integers(self, *values):
        return self.node(f"Constant<value = int64[{len(values)}] {{{', '.join(map(str, values))}}}>()")

    def number(self, *choices):
        return self.node(f"Constant<value = float {{{self.random.choice(choices)}}}>()")

    def gathered(self, places, *tensors):
        return [self.node(f"Gather({each}, {places})") for each in tensors]

    def filter(self, *pair):
        keep = self.node(f"Greater({pair[1]}, {self.number(0.1, 0.3, 0.6)})")
        if self.random.random() < 0.4:
            return [self.node(f"Compress<axis=0>({each}, {keep})") for each in pair]
        places = [self.node(f"Transpose({self.node(f'NonZero({keep})')})") for _ in pair]
        return [self.node(f"GatherND({each}, {at})") for each, at in zip(pair, places, strict=True)]

    def suppress(self, boxes, scores):
        image, classes = self.node(f"Reshape({boxes}, image)"), self.node(f"Unsqueeze({scores}, front)")
        if self.random.random() < 0.4:
            classes = self.node(f"Concat<axis=1>({classes}, {self.node(f'Sub(half, {classes})')})")
        most, least = self.integers(self.random.choice([1, 3, 20, 2**63 - 1])), self.number(-1, 0.2, 0.5)
        found = self.node(f"NonMaxSuppression({image}, {classes}, {most}, {self.number(0.1, 0.5)}, {least})")
        return self.gathered(self.node(f"Gather<axis=1>({found}, two)"), boxes, scores)

    def best(self, boxes, scores):
        length = self.node(f"Shape({scores})")
        if self.random.random() < 0.7:
            length = self.node(f"Min({length}, {self.integers(self.random.choice([1, 4, 30]))})")
        scores, places = self.node(f"TopK({scores}, {length})", 2)
        return *self.gathered(places, boxes), scores

    def slice(self, *pair):
        start, end, step = self.random.choice(
            [(0, 5, 1), (2, 2**63 - 1, 1), (-3, 2**63 - 1, 1), (0, -1, 1), (0, 2**63 - 1, 2)]
        )
        bounds = f"{self.integers(start)}, {self.integers(end)}, first, {self.integers(step)}"
        return [self.node(f"Slice({each}, {bounds})") for each in pair]

    def join(self, *pair):
        other = self.random.choice([self.filter, self.suppress, self.slice])(*self.random.choice(self.pairs))
        return [self.node(f"Concat<axis=0>({one}, {two})") for one, two in zip(pair, other, strict=True)]

    def pad(self, boxes, scores):
        before, after = self.random.choice([(0, 2), (1, 0), (1, 1)])
        boxes = self.node(f"Pad({boxes}, {self.integers(before, 0, after, 0)})")
        return boxes, self.node(f"Pad({scores}, {self.integers(before, after)}, {self.number(0, 0.4)})")

    def rescale(self, boxes, scores):
        flat = self.node(f"Mul({self.node(f'Reshape({boxes}, rest)')}, half)")
        boxes = self.node(
            f"Add({self.node(f'Reshape({flat}, rows)')}, {self.node(f'Unsqueeze({scores}, second)')})"
        )
        return boxes, self.node(f"ReduceMax<keepdims=0>({boxes}, second)")

    def number_rows(self, boxes, scores):
        length = self.node(f"Squeeze({self.node(f'Shape({scores})')})")
        places = self.node(f"Cast<to=1>({self.node(f'Range(zero, {length}, one)')})")
        return self.node(f"Add({boxes}, {self.node(f'Unsqueeze({places}, second)')})"), scores

    # Most of the others need real sizes.

    def flip(self, *pair):
        return [self.node(f"Slice({each}, rest, {self.integers(-(2**63))}, first, rest)") for each in pair]

    def multiply(self, boxes, scores):
        return self.node(f"MatMul({boxes}, mixing)"), scores

    def total(self, boxes, scores):
        return self.node(f"Add({boxes}, {self.node(f'ReduceSum({scores}, first)')})"), scores

    def distinct(self, boxes, scores):
        scores, places, _, _ = self.node(f"Unique<sorted={self.random.randint(0, 1)}>({scores})", 4)
        return *self.gathered(places, boxes), scores

    def branch(self, boxes, scores):
        is_empty, tag = self.node(f"Equal({self.node(f'Size({scores})')}, zero)"), next(self.numbers)
        cases = [
            f"g () => (float[?] {name}{tag}) {{ {name}{tag} = {name}({scores}) }}" for name in ("Neg", "Abs")
        ]
        return boxes, self.node(f"If({is_empty}) <then_branch = {cases[0]}, else_branch = {cases[1]}>")

    def graph(self, needs_sizes):
        steps = [self.filter, self.suppress, self.best, self.slice, self.join, self.pad, self.rescale]
        steps += [
            self.number_rows,
            *[self.flip, self.multiply, self.total, self.distinct, self.branch] * needs_sizes,
        ]
        self.pairs = [("boxes", "scores")]
        for step in [self.random.choice(steps[:2]), *self.random.choices(steps, k=self.random.randint(1, 3))]:
            self.pairs.append(step(*self.pairs[-1]))
        ends = "picked = Identity({0}) ranks = Identity({1}) shape = Shape({0})".format(*self.pairs[-1])
        return f"{SIGNATURE} {_CONSTANTS} {{ {' '.join(self.lines)} {ends} }}"


def random_selection(seed, needs_sizes):
    """The text of a graph. Without `needs_sizes`, its operators all work on counts."""
    return _Writer(seed).graph(needs_sizes)


def candidates(size, seed, best=1.0):
    """Multiples of a power of 2, so that sums are exact. The scores differ, and stay below `best`."""
    generator = np.random.default_rng(seed)
    corners = generator.integers(0, 16, (2, size, 2))
    boxes = np.concatenate([corners[0], corners[0] + corners[1] + 1], 1) / 16
    return {"boxes": np.float32(boxes), "scores": np.float32(generator.permutation(256)[:size] / 256 * best)}
