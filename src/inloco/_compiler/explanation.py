"""A plan in words."""

from collections import Counter

from inloco._compiler.plan import Loop, Plan


def explanation(plan: Plan) -> str:
    count = len(plan.launches)
    scratch = (
        f"{len(plan.slots)} scratch buffer{'s' * (len(plan.slots) != 1)}" if plan.slots else "no scratch"
    )
    lines = [f"{count} kernel{'s' * (count != 1)}, {scratch}"]
    for number, report in enumerate(plan.reports, 1):
        lines += [
            f"{_heading(loop)}: kernels {number} to {loop.launches.stop}"
            for loop in plan.loops
            if loop.launches.start == number - 1
        ]
        lines += [
            f"band by band: kernels {number} to {chain.launches.stop}"
            for chain in plan.chains
            if chain.launches.start == number - 1
        ]
        operators = Counter(origin.operator for origin in report.stage.origins)
        names = ", ".join(name if uses == 1 else f"{name} x{uses}" for name, uses in operators.items())
        place = f" (ends at {report.stage.origins[-1].place})" if report.stage.origins else ""
        lines.append(f"kernel {number}: {names or 'copy'}{place}")
        lines += [] if report.count is None else [f"  gives the size {str(report.count)!r}"]
        lines += [f"  kept {origin or 'a copy'}: {reason}" for origin, reason in report.kept]
    return "\n".join(lines)


def _heading(loop: Loop) -> str:
    if loop.flag is not None:
        return "if data says so" if loop.flag.truth else "otherwise"
    return "loop that data ends" if loop.moving_states else f"loop of {loop.steps} steps"
