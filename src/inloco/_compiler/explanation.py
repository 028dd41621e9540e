"""A plan in words."""

from collections import Counter, defaultdict

from inloco._compiler.bands import Chain
from inloco._compiler.plan import Loop, Plan


def explanation(plan: Plan) -> str:
    count = len(plan.launches)
    # All chains share one buffer for their bands.
    buffers = len(plan.slots) + bool(plan.chains)
    scratch = f"{buffers} scratch buffer{'s' * (buffers != 1)}" if buffers else "no scratch"
    headings: dict[int, list[str]] = defaultdict(list)
    repeated: list[Loop | Chain] = [*plan.loops, *plan.chains]
    for each in repeated:
        first, last = each.launches.start + 1, each.launches.stop - len(getattr(each, "rotations", ()))
        headings[first].append(f"{_heading(each)}: kernels {first} to {last}")
        if last < each.launches.stop:
            headings[last + 1].append("after the loop, if its states have traded memory:")
    lines = [f"{count} kernel{'s' * (count != 1)}, {scratch}"]
    for number, report in enumerate(plan.reports, 1):
        lines += headings[number]
        operators = Counter(origin.operator for origin in report.stage.origins)
        names = ", ".join(name if uses == 1 else f"{name} x{uses}" for name, uses in operators.items())
        place = f" (ends at {report.stage.origins[-1].place})" if report.stage.origins else ""
        lines.append(f"kernel {number}: {names or 'copy'}{place}")
        lines += [] if report.count is None else [f"  gives the size {str(report.count)!r}"]
        lines += [f"  kept {origin or 'a copy'}: {reason}" for origin, reason in report.kept]
    return "\n".join(lines)


def _heading(loop: Loop | Chain) -> str:
    if isinstance(loop, Chain):
        return "band by band"
    if loop.flag is not None:
        return "if data says so" if loop.flag.truth else "otherwise"
    if loop.is_preheader:
        return "once, if the next loop has a step"
    if loop.condition and loop.iteration is None:
        return "if data says so"
    place = f" at {loop.iteration.place}" if loop.iteration else ""
    if loop.moving_states or loop.condition:
        return f"loop{place} that data ends"
    counter = f", counted by {str(loop.counter)!r}" if loop.counter is not None else ""
    return f"loop{place} of {loop.steps} steps{counter}" + ", may run beside the next" * loop.is_paired
