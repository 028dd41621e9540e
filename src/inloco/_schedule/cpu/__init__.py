"""The CPU's schedules, and which of them a stage gets."""

from importlib import import_module

from inloco._base.target import Machine
from inloco._schedule.addresses import Schedule
from inloco._schedule.cpu.loops import schedule_loops
from inloco._schedule.cpu.pooling import schedule_pooling
from inloco._schedule.normalise import normalise, passing_numbers
from inloco._schedule.sliding import sliding_axes
from inloco._schedule.stage import Stage

# The module and the function of each. A plan needs few of them, and imports only those.
TEMPLATES = {
    "accumulation": ("accumulation", "schedule_accumulation"),
    "attention": ("attention", "schedule_attention"),
    "block matmul": ("block_matmul", "schedule_block_matmul"),
    "compaction": ("compaction", "schedule_compaction"),
    "convolution": ("convolution", "schedule_convolution"),
    "depthwise": ("depthwise", "schedule_depthwise"),
    "determinant": ("determinant", "schedule_determinant"),
    "fourier": ("fourier", "schedule_fourier"),
    "matmul": ("matmul", "schedule_matmul"),
    "planar": ("planar", "schedule_planar"),
    "quantised rows": ("quantised_rows", "schedule_quantised_rows"),
    "ranking": ("ranking", "schedule_ranking"),
    "sampled matmul": ("sparse_entries", "schedule_sampled"),
    "scan": ("scan", "schedule_scan"),
    "search": ("search", "schedule_search"),
    "sort": ("sorting", "schedule_sort"),
    "sparse matmul": ("sparse_matmul", "schedule_sparse_matmul"),
    "sparse softmax": ("sparse_entries", "schedule_softmax"),
    "suppression": ("suppression", "schedule_suppression"),
    "winograd": ("winograd", "schedule_winograd"),
}


def schedule(stage: Stage, machine: Machine) -> Schedule:
    stage = normalise(stage)
    if (opaque := stage.opaque()) is None:
        sliding = sliding_axes(stage)
        return schedule_pooling(stage, *sliding, machine) if sliding else schedule_loops(stage, machine)
    module, function = TEMPLATES[opaque.detail.name]
    if opaque.detail.name in ("convolution", "depthwise", "winograd"):
        stage = passing_numbers(stage)
    made: Schedule = getattr(import_module(f"{__name__}.{module}"), function)(stage, stage.opaque(), machine)
    return made
