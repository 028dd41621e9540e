"""A run in words."""

from inloco._artifact.artifact import Artifact


def explain(*artifacts: Artifact) -> str:
    """Several artifacts are the segments of one run."""
    if len(artifacts) == 1:
        return artifacts[0].explanation
    count = sum(each.kernel_count for each in artifacts)
    lines = [f"{count} kernels in {len(artifacts)} segments, since a size or a branch depends on data"]
    lines += [f"segment {number}: {each.explanation}" for number, each in enumerate(artifacts, 1)]
    return "\n".join(lines)
