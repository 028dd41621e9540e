"""The GPU's schedules, and which of them a stage gets.

No result depends on the order in which groups run: there are no atomic sums.
"""

from inloco._kernel.machine import Machine
from inloco._schedule.addresses import Schedule
from inloco._schedule.gpu.maps import schedule_map
from inloco._schedule.gpu.reductions import reductions_in, schedule_reductions, without_rows
from inloco._schedule.normalise import normalise
from inloco._schedule.stage import Stage


def schedule(stage: Stage, machine: Machine) -> Schedule:
    stage = normalise(without_rows(stage))
    assert not stage.whole() and not stage.ordered_variables(), "LEAD is writing this schedule"
    return (schedule_reductions if reductions_in(stage.stores) else schedule_map)(stage, machine)
