"""The chart of inloco beside its peers. Run as a program, it draws again the numbers that a run saved."""

import argparse
import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

# The ways in, which head the groups of lines.
JIT = "Array code: jit"
LOAD = "ONNX and TFLite: load"
DROP_IN = "In the place of ONNX Runtime"
GENERATION = "Text generation"
TORCH_COMPILE = "A backend of torch.compile"

# Peers that the tables know under two names.
_ALIASES = {"jax.jit": "JAX", "torch.compile": "Inductor", "Eager": "PyTorch"}
# A marker and a colour. Peers that share a group differ in both.
_MARKS = {
    "NumPy": ("o", "#0072b2"),
    "numexpr": ("v", "#8c6d31"),
    "PyTorch": ("s", "#d55e00"),
    "Inductor": ("D", "#7b3fa0"),
    "JAX": ("^", "#009e73"),
    "SciPy": ("p", "#56b4e9"),
    "MKL": ("X", "#cc79a7"),
    "Numba": ("P", "#e69f00"),
    "ONNX Runtime": ("o", "#0072b2"),
    "onnxruntime-genai": ("o", "#0072b2"),
    "OpenVINO": ("D", "#e69f00"),
    "LiteRT": ("^", "#009e73"),
}
_OTHER_MARK = ("h", "#555555")
_INK, _GREY, _FAINT = "#1f2328", "#59636e", "#e3e6ea"
_STYLE = {
    "font.size": 8.5,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "text.color": _INK,
    "svg.fonttype": "none",
    # The same numbers then give the same file.
    "svg.hashsalt": "inloco",
}
# In inches, of which a browser shows 96 pixels.
_WIDTH, _LINE, _LEFT, _RIGHT, _MARGIN = 8.33, 0.215, 3.0, 0.65, 0.15
# In lines: the room for the title, each group's heading, and the axis with the caption.
_TOP, _HEADING, _BOTTOM = 3, 1.6, 4.6


@dataclass(frozen=True)
class Comparison:
    way_in: str
    title: str
    # Each peer's time over inloco's.
    multiples: Mapping[str, float]


@dataclass
class Chart:
    caption: str
    comparisons: list[Comparison] = field(default_factory=list)

    @classmethod
    def load(cls, path: Path) -> "Chart":
        saved = json.loads(path.read_text())
        return cls(saved["caption"], [Comparison(**each) for each in saved["comparisons"]])

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=2) + "\n")

    def draw(self, path: Path) -> None:
        from matplotlib import rc_context
        from matplotlib.figure import Figure

        groups = defaultdict(list)
        for each in self.comparisons:
            groups[each.way_in].append(each)
        multiples = [1, *(value for each in self.comparisons for value in each.multiples.values())]
        limits = min(multiples) / 1.25, max(2, *multiples) * 1.15
        lines = _TOP + len(groups) * _HEADING + len(self.comparisons) + _BOTTOM
        left, width = _LEFT / _WIDTH, 1 - (_LEFT + _RIGHT) / _WIDTH
        with rc_context(_STYLE):
            figure, line = Figure((_WIDTH, lines * _LINE)), _TOP

            def write(line: float, text: str, x: float = _MARGIN, **style: Any) -> None:
                figure.text(x / _WIDTH, 1 - line / lines, text, va="center", **style)

            write(1.2, "Each peer's time as a multiple of inloco's", size=12, weight="bold")
            write(
                2.3, "To the right of the line at 1, inloco is faster. The scale is logarithmic.", color=_GREY
            )
            write(2.3, "Fastest peer", _WIDTH - _MARGIN, color=_GREY, ha="right")
            for way_in, comparisons in groups.items():
                write(line + _HEADING - 0.5, way_in, weight="bold", size=9)
                line += _HEADING
                for number, each in enumerate(comparisons):
                    write(line + number + 0.5, each.title)
                    fastest = f"{min(each.multiples.values()):.2f}"
                    write(line + number + 0.5, fastest, _WIDTH - _MARGIN, ha="right")
                line += len(comparisons)
                axes = figure.add_axes((left, 1 - line / lines, width, len(comparisons) / lines))
                _draw_scale(axes, *limits, len(comparisons))
                _draw_marks(axes, comparisons)
            axes.tick_params(labelbottom=True)
            write(lines - 2.2, self.caption, color=_GREY, size=8)
            write(
                lines - 1.3, "A mean is geometric, over the rows that the peer can run.", color=_GREY, size=8
            )
            metadata = dict.fromkeys(("Creator", "Date", "Format", "Type")) if path.suffix == ".svg" else None
            figure.savefig(path, facecolor="white", metadata=metadata)


def _draw_scale(axes: Any, lowest: float, highest: float, count: int) -> None:
    powers = range(math.floor(math.log10(lowest)), math.ceil(math.log10(highest)))
    ticks = [step * 10.0**power for power in powers for step in (1, 2, 3, 5)]
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set(xlim=(lowest, highest), ylim=(count - 0.5, -0.5), yticks=[], frame_on=False, axisbelow=True)
    axes.minorticks_off()
    axes.tick_params(length=0, pad=5, labelbottom=False, labelcolor=_INK)
    axes.grid(axis="x", color=_FAINT)
    axes.hlines(range(count), lowest, highest, _FAINT, linewidth=0.6, zorder=0)
    axes.axvline(1, color=_INK, linewidth=1.2, zorder=2)


def _draw_marks(axes: Any, comparisons: Sequence[Comparison]) -> None:
    places = defaultdict(list)
    for number, each in enumerate(comparisons):
        # A bar from inloco to the fastest peer.
        axes.plot(
            [1, min(each.multiples.values())],
            [number] * 2,
            color="#aab2bb",
            linewidth=2.5,
            solid_capstyle="butt",
            zorder=1,
        )
        for peer, multiple in each.multiples.items():
            places[_ALIASES.get(peer, peer)].append((multiple, number))
    for peer, points in places.items():
        marker, colour = _MARKS.get(peer, _OTHER_MARK)
        # Translucent, so that no mark hides another.
        style = {
            "markeredgecolor": colour,
            "markerfacecolor": (colour, 0.35),
            "markeredgewidth": 1.1,
            "markersize": 6,
        }
        axes.plot(*zip(*points, strict=True), marker, label=peer, zorder=3, **style)
    spacing = {
        "borderpad": 0,
        "borderaxespad": 0.4,
        "handlelength": 1,
        "handletextpad": 0.3,
        "columnspacing": 0.9,
    }
    axes.legend(
        loc="lower left", bbox_to_anchor=(0, 1), ncols=len(places), frameon=False, fontsize=8, **spacing
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.chart", description="Draw a run's chart again.")
    parser.add_argument("numbers", type=Path, metavar="FILE.json", help="as `--chart` saved them")
    parser.add_argument("picture", type=Path, metavar="FILE.svg", help="or a PNG")
    arguments = parser.parse_args()
    Chart.load(arguments.numbers).draw(arguments.picture)


if __name__ == "__main__":
    main()
