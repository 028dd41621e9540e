"""The GPU's schedules, and which of them a stage gets.

No result depends on the order in which groups run: there are no atomic sums.
"""

from inloco._base.target import Machine
from inloco._schedule.addresses import Schedule
from inloco._schedule.gpu.attention import schedule_attention
from inloco._schedule.gpu.compaction import schedule_compaction
from inloco._schedule.gpu.determinant import schedule_determinant
from inloco._schedule.gpu.maps import schedule_map
from inloco._schedule.gpu.matmul import schedule_convolution, schedule_depthwise, schedule_matmul
from inloco._schedule.gpu.reductions import reductions_in, schedule_reductions, without_rows
from inloco._schedule.gpu.scan import schedule_scan
from inloco._schedule.gpu.scatters import schedule_accumulation, schedule_scatter
from inloco._schedule.gpu.search import schedule_search
from inloco._schedule.gpu.sorting import schedule_ranking
from inloco._schedule.gpu.sparse import schedule_sampled, schedule_softmax, schedule_sparse_matmul
from inloco._schedule.gpu.suppression import schedule_suppression
from inloco._schedule.normalise import normalise
from inloco._schedule.stage import Stage

TEMPLATES = {
    "accumulation": schedule_accumulation,
    "attention": schedule_attention,
    "compaction": schedule_compaction,
    "convolution": schedule_convolution,
    "depthwise": schedule_depthwise,
    "determinant": schedule_determinant,
    "matmul": schedule_matmul,
    "ranking": schedule_ranking,
    "sampled matmul": schedule_sampled,
    "scan": schedule_scan,
    "search": schedule_search,
    "sort": schedule_ranking,
    "suppression": schedule_suppression,
    "sparse matmul": schedule_sparse_matmul,
    "sparse softmax": schedule_softmax,
}


def schedule(stage: Stage, machine: Machine) -> Schedule:
    stage = normalise(without_rows(stage))
    if opaque := stage.opaque():
        return TEMPLATES[opaque.detail.name](stage, opaque, machine)
    if any(each.bound for each in stage.stores):
        return schedule_scatter(stage, machine)
    return (schedule_reductions if reductions_in(stage.stores) else schedule_map)(stage, machine)
