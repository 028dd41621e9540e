"""Which axes of an input are an image's."""

from collections.abc import Sequence

from inloco._base.errors import ArgumentError
from inloco._cli.terminal import spell_shape

CHANNEL_COUNTS = (1, 3, 4)
_USUAL = {3: ("CHW", "HWC"), 4: ("NCHW", "NHWC")}
# Without an axis of channels, only fixed sizes tell an image from a batch of sequences.
_GREY = {2: "HW", 3: "NHW"}

Shape = Sequence[int | str]


def layout_of(name: str, shape: Shape, wanted: str | None) -> str:
    """A letter for each axis: N for a batch, C for the channels, and H and W."""
    about = f"input {name!r} has shape {spell_shape(shape)}"
    if wanted is not None:
        return _checked(wanted.upper(), shape, about)
    usual = _USUAL.get(len(shape), ())
    fitting = [each for each in usual if shape[each.index("C")] in CHANNEL_COUNTS]
    if len(fitting) == 1:
        return fitting[0]
    if not fitting and len(shape) in _GREY and all(isinstance(size, int) and size > 1 for size in shape[-2:]):
        return _GREY[len(shape)]
    if fitting:
        raise ArgumentError(
            f"{about}, whose channels could come first or last; give --layout {' or --layout '.join(fitting)}"
        )
    raise ArgumentError(
        f"{about}, which is not plainly that of an image with 1, 3 or 4 channels; "
        f"if it is one, name its axes, as in --layout {usual[0] if usual else _GREY.get(len(shape), 'NCHW')}"
    )


def _checked(layout: str, shape: Shape, about: str) -> str:
    if sorted(layout.replace("N", "")) not in (["H", "W"], ["C", "H", "W"]):
        raise ArgumentError(f"--layout has H, W and perhaps N and C, as in NCHW or HWC, and not {layout!r}")
    if len(layout) != len(shape):
        raise ArgumentError(f"{about}, but --layout {layout} has {len(layout)} axes")
    channels = shape[layout.index("C")] if "C" in layout else 1
    if isinstance(channels, int) and channels not in CHANNEL_COUNTS:
        raise ArgumentError(
            f"{about}, so --layout {layout} means {channels} channels; an image has 1, 3 or 4"
        )
    return layout
