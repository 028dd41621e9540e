"""The CPU's schedules, and which of them a stage gets."""

from inloco._base.target import Machine
from inloco._schedule.addresses import Schedule
from inloco._schedule.cpu.accumulation import schedule_accumulation
from inloco._schedule.cpu.attention import schedule_attention
from inloco._schedule.cpu.convolution import schedule_convolution
from inloco._schedule.cpu.depthwise import schedule_depthwise
from inloco._schedule.cpu.determinant import schedule_determinant
from inloco._schedule.cpu.loops import schedule_loops
from inloco._schedule.cpu.matmul import schedule_matmul
from inloco._schedule.cpu.ranking import schedule_ranking
from inloco._schedule.cpu.scan import schedule_scan
from inloco._schedule.cpu.sparse_entries import schedule_sampled, schedule_softmax
from inloco._schedule.cpu.sparse_matmul import schedule_sparse_matmul
from inloco._schedule.normalise import normalise, passing_numbers
from inloco._schedule.stage import Stage

TEMPLATES = {
    "accumulation": schedule_accumulation,
    "attention": schedule_attention,
    "convolution": schedule_convolution,
    "depthwise": schedule_depthwise,
    "determinant": schedule_determinant,
    "matmul": schedule_matmul,
    "ranking": schedule_ranking,
    "sampled matmul": schedule_sampled,
    "scan": schedule_scan,
    "sparse matmul": schedule_sparse_matmul,
    "sparse softmax": schedule_softmax,
}


def schedule(stage: Stage, machine: Machine) -> Schedule:
    stage = normalise(stage)
    if (opaque := stage.opaque()) and opaque.detail.name in ("convolution", "depthwise"):
        stage = passing_numbers(stage)
    if opaque := stage.opaque():
        return TEMPLATES[opaque.detail.name](stage, opaque, machine)
    return schedule_loops(stage, machine)
