"""Everyday work at shapes, orders and types that nobody has tuned for."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

# One, three, 64 and many rows, and the same for columns, with a million elements each.
SHAPES = ((1, 1_000_000), (3, 333_333), (64, 15_625), (1000, 1000), (15_625, 64), (333_333, 3))
_SOME_SHAPES = (SHAPES[1], SHAPES[3], SHAPES[5])
_SMALL_SHAPES = ((3, 3333), (100, 100), (3333, 3))
LIMIT, SORTING_LIMIT = 1.25, 2


@dataclass(frozen=True)
class Operand:
    shape: tuple[int, ...]
    dtype: str = "float32"
    # "C", "F", "stepped" (every other element of the last axis), or "reversed" along it.
    layout: str = "C"
    # Integers lie below this.
    end: int = 100
    # "random", or along the last axis "rising" or "falling".
    order: str = "random"
    # If not 0, the most different values that it has.
    distinct: int = 0

    def made(self, random: np.random.Generator) -> np.ndarray:
        shape = (*self.shape[:-1], self.shape[-1] * 2) if self.layout == "stepped" else self.shape
        is_float = np.dtype(self.dtype).kind == "f"
        values = random.uniform(0.5, 1.5, shape) if is_float else random.integers(0, self.end, shape)
        if self.distinct:
            values = random.choice(values.ravel()[: self.distinct], shape)
        if self.order != "random":
            values = np.sort(values)[..., :: 1 if self.order == "rising" else -1]
        array = np.asarray(values, self.dtype, order="F" if self.layout == "F" else "C")
        return array[..., :: {"stepped": 2, "reversed": -1}.get(self.layout, 1)]

    def __str__(self) -> str:
        details = [self.dtype] * (self.dtype != "float32") + [self.layout] * (self.layout != "C")
        details += [self.order] * (self.order != "random") + [f"{self.distinct}-valued"] * bool(self.distinct)
        return " ".join(["x".join(map(str, self.shape)), *details])


@dataclass(frozen=True)
class Case:
    """`work` is a NumPy expression, or for ONNX Runtime the nodes of a graph, over `x`, `y` and `z`."""

    family: str
    work: str
    operands: tuple[Operand, ...]
    is_model: bool = False
    # For a model: initializers, as a name and an array or an operand each.
    weights: tuple[tuple[str, Any], ...] = ()

    @property
    def limit(self) -> float:
        """The most that inloco may take, as a multiple of the peer's time."""
        return SORTING_LIMIT if self.family == "sorting" else LIMIT

    def __str__(self) -> str:
        return f"{self.work} of {', '.join(map(str, self.operands))}"


def _numpy(family: str) -> Callable[..., Case]:
    return lambda work, *operands: Case(family, work, operands)


def _reductions() -> Iterator[Case]:
    case = _numpy("reductions")
    for name, shape, axis in product(("sum", "max", "argmax"), SHAPES, (0, 1)):
        yield case(f"x.{name}({axis})", Operand(shape))
    for name, dtype, shape, axis in product(("sum", "max"), ("uint8", "float64"), _SOME_SHAPES, (0, 1)):
        yield case(f"x.{name}({axis})", Operand(shape, dtype))
    for name, layout, shape in product(("sum", "min"), ("F", "stepped"), _SOME_SHAPES):
        yield from (case(f"x.{name}({axis})", Operand(shape, layout=layout)) for axis in (0, 1))
    for name, dtype in product(("sum", "max", "argmin"), ("float32", "float64", "int8", "int32", "int64")):
        yield case(f"x.{name}()", Operand((1_000_000,), dtype))
    for work, shape, axis in product(("x.mean", "x.std", "(x > 2).any"), _SOME_SHAPES, (0, 1)):
        yield case(f"{work}({axis})", Operand(shape))
    for axes in ((0, 1), (0, 2), (1, 2), 1):
        yield from (case(f"x.sum({axes})", Operand(shape)) for shape in ((3, 480, 640), (480, 640, 3)))
    for work, shape, axis in product(("x.prod", "x.var", "(x > 1).sum"), _SOME_SHAPES, (0, 1)):
        yield case(f"{work}({axis})", Operand(shape))
    for name, dtype, axis in product(("sum", "max", "argmax"), ("bool", "int16", "float16"), (None, 0, 1)):
        # In float16 NumPy's sums of columns stray too far to compare, and that of all overflows.
        is_wide = (name, dtype) == ("sum", "float16")
        work = f"x.{name}({axis}{', np.float32' * is_wide})"
        yield case(work, Operand((1000, 1000), dtype, end=2 if dtype == "bool" else 100))
    yield from (case(f"x.{name}(0)", Operand((4096, 4096))) for name in ("sum", "max"))
    yield from (case(f"x.all({axis})", Operand((1000, 1000), "bool", end=10**9)) for axis in ("", 0, 1))
    for name, shape, axis in product(("sum", "max", "argmax"), _SMALL_SHAPES, (0, 1)):
        yield case(f"x.{name}({axis})", Operand(shape))
    for name, channels, axes in product(("mean", "max"), (2, 4, 5), ((0, 1), 2)):
        yield case(f"x.{name}({axes})", Operand((480, 640, channels), "uint8"))


def _scans() -> Iterator[Case]:
    for shape, axis in product(SHAPES, (0, 1)):
        yield Case("scans", f"x.cumsum({axis})", (Operand(shape),))
    for dtype in ("int64", "int32", "uint8", "float64"):
        yield Case("scans", "x.cumsum()", (Operand((1_000_000,), dtype),))
    for shape, axis in product(_SOME_SHAPES, (0, 1)):
        yield Case("scans", f"x.cumsum({axis})", (Operand(shape, "int64"),))


def _maps() -> Iterator[Case]:
    case = _numpy("maps")
    for shape, layout in product(_SOME_SHAPES, ("C", "F", "stepped", "reversed")):
        x = Operand(shape, layout=layout)
        yield from (case("x + y", x, x), case("np.exp(x)", x))
    for shape in _SOME_SHAPES:
        x = Operand(shape)
        yield case("x + y", x, Operand(shape, layout="F"))
        yield from (case("x * y", x, Operand(other)) for other in (shape[1:], (shape[0], 1)))
    for dtype in ("uint8", "int16", "int64", "float16", "float64"):
        x = Operand((1_000_000,), dtype)
        yield from (case(work, x, x) for work in ("x + y", "np.where(x > y, x, y)", "x // (y + 1)"))
        yield case("x.astype(np.float32)", x)
    for dtype in ("uint8", "int32", "int64", "float32"):
        x = Operand((1_000_000,), dtype)
        yield from (case(work, x) for work in ("x // 7", "x % 7", "np.clip(x, 1, 50)", "x > 1", "x ** 2"))
    for channels, dtype in product((2, 3, 5), ("float32", "uint8")):
        image = Operand((480, 640, channels), dtype)
        yield case("x * y", image, Operand((channels,), dtype))
        yield case("np.where(y > 1, x, 0)", image, Operand((480, 640, 1), dtype))
    for shape in _SMALL_SHAPES:
        yield from (case("x * y", Operand(shape), Operand(other)) for other in (shape, (shape[0], 1)))
    mask = Operand((1_000_000,), "bool", end=2)
    yield from (case("x & ~y", mask, mask), case("np.where(x, y, 0)", mask, Operand((1_000_000,))))


def _moves() -> Iterator[Case]:
    case = _numpy("moves")
    for shape, dtype in product(_SOME_SHAPES, ("float32", "uint8")):
        x = Operand(shape, dtype)
        yield case("np.ascontiguousarray(x.T)", x)
        for axis in (0, 1):
            yield case(f"np.concatenate([x, y], {axis})", x, x)
            yield case(f"np.take(x, y, {axis})", x, Operand((shape[axis],), "int64", end=shape[axis]))
    for dtype in ("float32", "uint8"):
        image = Operand((480, 640, 3), dtype)
        yield case("np.pad(x, ((2, 2), (2, 2), (0, 0)))", image)
        yield case("np.pad(x, ((2, 2), (2, 2), (0, 0)), mode='reflect')", image)
        yield case("x[..., ::-1].copy()", image)
        yield case("x[::2, ::2].copy()", image)
        yield case("np.tile(x, (2, 2, 1))", image)
        yield case("np.stack([x, y], -1)", *[Operand((480, 640), dtype)] * 2)
        yield from (case(f"np.flip(x, {axis}).copy()", image) for axis in (0, 1))
        yield case("np.broadcast_to(x[:, None, :, None], (480, 2, 640, 2, 3)).reshape(960, 1280, 3)", image)
        yield case("np.concatenate([x[:, -1:], x[:, :-1]], 1)", image)
        yield from (case(f"x.transpose{order}.copy()", image) for order in ((2, 0, 1), (1, 0, 2)))
        yield case("np.concatenate([x, y], 2)", image, Operand((480, 640, 1), dtype))
        for channels in (2, 3, 5):
            yield case("x.transpose(1, 2, 0).copy()", Operand((channels, 480, 640), dtype))
        for order in ((0, 2, 3, 1), (0, 2, 1, 3), (3, 2, 1, 0)):
            yield case(f"x.transpose{order}.copy()", Operand((8, 48, 56, 56), dtype))
    table, positions = Operand((256,)), Operand((1_000_000,), "uint8", end=256)
    yield from (case("x[y]", table, positions), case("np.take(x, y)", table, positions))
    for shape in ((1_000_000,), (333_333, 3), (15_625, 64)):
        rows = Operand(shape[:1], "int64", end=shape[0])
        yield case("(x := x.copy(), x.__setitem__(y, 1))[0]", Operand(shape), rows)
    for shape in _SMALL_SHAPES:
        x = Operand(shape)
        yield from (case("x.T.copy()", x), case("np.concatenate([x, y], 1)", x, x))


def _sorting() -> Iterator[Case]:
    case = _numpy("sorting")
    kinds: list[dict[str, Any]] = [
        {},
        {"order": "rising"},
        {"order": "falling"},
        {"distinct": 1},
        {"distinct": 5},
    ]
    for dtype, kind in product(("float32", "float64", "int16", "int32", "int64", "uint8"), kinds):
        x = Operand((1_000_000,), dtype, end=1 << 8 * np.dtype(dtype).itemsize - (dtype != "uint8"), **kind)
        yield from (case("np.sort(x)", x), case("np.argsort(x, stable=True)", x))
    for shape, dtype, axis in product((*SHAPES[2:], (5000, 200)), ("float32", "float64"), (0, 1)):
        yield case(f"np.sort(x, {axis})", Operand(shape, dtype))
    yield from (case("np.argsort(x, stable=True)", Operand(shape)) for shape in SHAPES[3:])


def _matmuls() -> Iterator[Case]:
    case = _numpy("matmuls")
    sizes = [(8, 100_000, 8), (1, 1000, 1000), (1000, 1000, 1), (1000, 1, 1000), (100_000, 3, 3)]
    sizes += [(3, 3, 100_000), (3, 1000, 1000), (1000, 1000, 3), (300, 300, 300), (1, 1_000_000, 1)]
    for (rows, depth, columns), (left, right) in product(sizes, ("CC", "FC", "CF")):
        yield case("x @ y", Operand((rows, depth), layout=left), Operand((depth, columns), layout=right))
    sizes = [
        (1000, 1000, 1000),
        (512, 512, 512),
        (64, 4096, 64),
        (16, 1000, 1000),
        (2000, 500, 16),
        (70, 70, 70),
    ]
    for (rows, depth, columns), (left, right) in product(sizes, ("CC", "FC", "CF")):
        yield case("x @ y", Operand((rows, depth), layout=left), Operand((depth, columns), layout=right))
    for rows, depth, columns in ((300, 300, 300), (1, 1000, 1000), (1000, 1000, 1), (8, 50_000, 8)):
        yield case("x @ y", Operand((rows, depth), "float64"), Operand((depth, columns), "float64"))
    for shape, dtype in product(((100_000, 3), (50_000, 20), (10_000, 100)), ("float32", "float64")):
        yield case("x.T @ x", Operand(shape, dtype))
    yield case("x @ x.T", Operand((20, 50_000)))
    yield from (case("x @ y", *[Operand((length,))] * 2) for length in (10_000, 1_000_000))
    batches = [(20_000, 3, 3, 3), (5000, 8, 8, 8), (500, 32, 32, 32), (12, 128, 64, 128), (1000, 1, 64, 64)]
    for count, rows, depth, columns in [*batches, (1000, 64, 64, 1), (100, 4, 2000, 4), (200, 100, 4, 100)]:
        yield case("x @ y", Operand((count, rows, depth)), Operand((count, depth, columns)))


def _model(family: str, nodes: str, *shapes: tuple[int, ...], **weights: Any) -> Case:
    return Case(family, nodes, tuple(map(Operand, shapes)), True, tuple(weights.items()))


def _window(rank: int, size: int, step: int) -> str:
    return f"kernel_shape={[size] * rank}, strides={[step] * rank}, pads={[(size - 1) // 2] * 2 * rank}"


def _pools() -> Iterator[Case]:
    images = ((1, 1, 480, 640), (1, 3, 352, 352), (1, 256, 40, 40))
    for name, shape, (size, step) in product(("Max", "Average"), images, ((2, 2), (5, 1), (9, 1), (31, 1))):
        yield _model("pools", f"out = {name}Pool<{_window(2, size, step)}>(x)", shape)
    for name, shape in product(("Max", "Average"), images):
        yield _model("pools", f"out = Global{name}Pool(x)", shape)
    for name in ("Max", "Average", "Lp"):
        for shape, size, step, more in (
            ((1, 64, 112, 112), 3, 2, ""),
            ((1, 64, 111, 111), 3, 2, ", ceil_mode=1"),
            ((1, 512, 7, 7), 3, 1, ""),
            ((1, 3, 352, 352), 7, 7, ""),
            ((1, 1, 128, 128), 65, 1, ""),
            ((1, 1, 500_000), 3, 2, ""),
            ((1, 1, 100_000), 401, 1, ""),
            ((8, 64, 500), 25, 1, ""),
            ((1, 8, 32, 48, 48), 2, 2, ""),
            ((1, 1, 48, 64, 64), 5, 1, ""),
        ):
            if name != "Lp" or size < 10:
                yield _model(
                    "pools", f"out = {name}Pool<{_window(len(shape) - 2, size, step)}{more}>(x)", shape
                )
    for shape, (size, step) in product(images[1:], ((2, 2), (3, 2), (9, 1))):
        yield _model("pools", f"peaks, at = MaxPool<{_window(2, size, step)}>(x) out = Cast<to=1>(at)", shape)
    yield _model("pools", f"out = MaxPool<{_window(2, 5, 2)}, dilations=[3,3]>(x)", images[1])
    yield _model("pools", f"out = AveragePool<{_window(2, 5, 1)}, count_include_pad=1>(x)", images[1])
    for name, shape, (size, step) in product(
        ("Max", "Average"), ((1, 240, 320, 3), (1, 40, 40, 256)), ((2, 2), (3, 2), (3, 1), (13, 1))
    ):
        pool = f"{name}Pool<{_window(2, size, step)}>"
        nodes = f"p = Transpose<perm=[0,3,1,2]>(x) q = {pool}(p) out = Transpose<perm=[0,2,3,1]>(q)"
        yield _model("pools", nodes, shape)


def _resizes() -> Iterator[Case]:
    images = ((1, 3, 240, 320), (1, 64, 32, 32))
    for mode, shape, percent in product(("nearest", "linear", "cubic"), images, (50, 200, 270)):
        scales = {f"percent{percent}": np.float32([100, 100, percent, percent]) / 100}
        yield _model("resizes", f'out = Resize<mode="{mode}">(x, , percent{percent})', shape, **scales)
    for mode, shape in product(
        ("nearest", "linear"), ((1, 240, 320, 3), (1, 240, 320, 6), (1, 128, 128, 8), (1, 32, 32, 64))
    ):
        twice = np.float32([1, 2, 2, 1])
        yield _model("resizes", f'out = Resize<mode="{mode}">(x, , twice)', shape, twice=twice)
    for shape, size in (((1, 1, 100_000), [1, 1, 400_000]), ((1, 2, 24, 32, 32), [1, 2, 48, 64, 64])):
        yield _model("resizes", 'out = Resize<mode="linear">(x, , , size)', shape, size=np.int64(size))
    nodes = " ".join(f'r{at} = Resize<mode="linear">({name}, , , size)' for at, name in enumerate("xyz"))
    nodes += " all = Concat<axis=1>(r0, r1, r2) out = Transpose<perm=[0,2,3,1]>(all)"
    for size in (64, 128):
        shapes = ((1, size, size // factor, size // factor) for factor in (8, 4, 2))
        yield _model("resizes", nodes, *shapes, size=np.int64([1, size, size, size]))


def _convolutions() -> Iterator[Case]:
    def case(name: str, shape: tuple[int, ...], weights: tuple[int, ...], **settings: Any) -> Case:
        settings = {"pads": [each // 2 for each in weights[2:]] * 2} | settings
        attributes = ", ".join(f"{key}={value}" for key, value in settings.items())
        label = "w" + "x".join(map(str, weights))
        return _model(
            "convolutions", f"out = {name}<{attributes}>(x, {label})", shape, **{label: Operand(weights)}
        )

    # Filters, layers with few channels, heads, and one of many channels on a small image.
    layers = [
        (1, 1, 480, 3),
        (1, 1, 480, 9),
        (3, 3, 224, 7),
        (8, 8, 128, 3),
        (1, 32, 224, 3),
        (4, 12, 128, 5),
    ]
    layers += [(16, 1, 256, 3), (64, 3, 128, 3), (32, 8, 128, 3), (32, 2, 256, 1), (16, 16, 128, 3)]
    for channels, outputs, side, size in (*layers, (512, 512, 7, 3)):
        yield case("Conv", (1, channels, side, side), (outputs, channels, size, size))
    for outputs, size in ((64, 7), (16, 3), (24, 5)):
        yield case("Conv", (1, 3, 224, 224), (outputs, 3, size, size), strides=[2, 2])
    yield case("Conv", (1, 3, 224, 224), (96, 3, 4, 4), strides=[4, 4], pads=[0] * 4)
    yield case("Conv", (64, 1, 28, 28), (6, 1, 5, 5))
    yield case("Conv", (1, 32, 64, 64), (32, 32, 3, 3), dilations=[4, 4])
    yield from (case("Conv", (1, 128, 56, 56), (128, 128 // each, 3, 3), group=each) for each in (4, 32))
    depthwise = (3, 480, 5), (16, 224, 3), (36, 32, 3), (96, 56, 7), (256, 28, 3), (672, 14, 5), (64, 56, 31)
    for channels, side, size in depthwise:
        yield case("Conv", (1, channels, side, side), (channels, 1, size, size), group=channels)
    yield case("Conv", (1, 64, 112, 112), (64, 1, 3, 3), group=64, strides=[2, 2])
    yield from (case("Conv", (1, 256, 1000), (256, 1, size), group=256) for size in (4, 31))
    yield case("Conv", (1, 1, 160_000), (1, 1, 63))
    yield case("Conv", (1, 1, 160_000), (64, 1, 10), strides=[5])
    yield case("Conv", (1, 32, 8000), (1, 32, 7))
    yield case("Conv", (1, 64, 2000), (64, 64, 3), dilations=[9])
    yield from (case("Conv", (1, each, 24, 32, 32), (8, each, 3, 3, 3)) for each in (1, 8))
    for channels, outputs, size in ((24, 1, 2), (64, 32, 2), (64, 3, 4), (32, 16, 3), (2, 2, 16)):
        settings = {"strides": [max(size // 2, 2)] * 2, "pads": [size // 4] * 4}
        yield case("ConvTranspose", (1, channels, 64, 64), (channels, outputs, size, size), **settings)
    yield case("ConvTranspose", (1, 64, 500), (64, 32, 16), strides=[8], pads=[4, 4])


def _layers() -> Iterator[Case]:
    for shape, axis in product(_SOME_SHAPES, (0, 1)):
        yield _model("layers", f"out = Softmax<axis={axis}>(x)", shape)
    yield from (
        _model("layers", "out = Softmax(x)", shape) for shape in (SHAPES[2], (32, 32_000), (8, 128_000))
    )
    for shape in _SOME_SHAPES:
        yield _model("layers", "out = LayerNormalization(x, w)", shape, w=Operand(shape[1:]))
    square = Operand((512, 512))
    yield _model("layers", "w = MatMul(u, v) out = MatMul(x, w)", (1, 512), u=square, v=square)


def _selections() -> Iterator[Case]:
    rows = [((4, 50_000), k) for k in (1, 50, 5000)] + [((200, 1000), 5), ((20_000, 8), 2)]
    for (shape, k), order in product(rows, ("random", "rising")):
        weights = ((f"k{k}", np.int64([k])),)
        yield Case("selections", f"out, at = TopK(x, k{k})", (Operand(shape, order=order),), True, weights)
    # Scores and corners are uniform, so the threshold says what share of the boxes are candidates.
    for boxes, classes, most, per_mille in ((1000, 1, 100, 1000), (20_000, 1, 10, 1000), (8400, 80, 100, 2)):
        limits = {f"most{most}": np.int64([most]), "iou": np.float32([0.5])}
        limits["least"] = np.float32([1.5 - per_mille / 1000])
        nodes = f"kept = NonMaxSuppression(x, y, {', '.join(limits)}) out = Cast<to=1>(kept)"
        yield _model("selections", nodes, (1, boxes, 4), (1, classes, boxes), **limits)


def _loops() -> Iterator[Case]:
    """Each counts up until its data passes an end, and keeps its state, or all its states too."""
    for size, end, stacks in product((4, 1000), (10, 1000), (False, True)):
        row, result = (", float[?] r", "r = Neg(t)") if stacks else ("", "")
        body = f"g (int64 i, bool c, float[{size}] s) => (bool d, float[{size}] t{row})"
        body += f" {{ t = Add(s, one) m = ReduceMax<keepdims=0>(t) d = Less(m, end{end}) {result} }}"
        weights = {"yes": np.array(True), "one": np.float32(1), f"end{end}": np.float32(end)}
        yield _model("loops", f"{'last, ' * stacks}out = Loop(, yes, x) <body = {body}>", (size,), **weights)


CASES = [
    case
    for family in (
        _reductions,
        _scans,
        _maps,
        _moves,
        _sorting,
        _matmuls,
        _pools,
        _resizes,
        _convolutions,
        _layers,
        _selections,
        _loops,
    )
    for case in family()
]
