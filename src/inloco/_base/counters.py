"""Process-wide counters."""

_counts = dict.fromkeys(("traces", "plans", "kernels_compiled", "kernels_from_disk"), 0)


def count(name: str) -> None:
    _counts[name] += 1


def stats() -> dict[str, int]:
    """Counters for this process.

    `traces` and `plans` count functions traced and graphs planned. `kernels_compiled` counts
    kernels that went through LLVM or a GPU's compiler, and `kernels_from_disk` those read from the
    cache instead.
    """
    return dict(_counts)
