"""The limits that Linux puts on a container."""

from collections.abc import Iterator
from pathlib import Path


def read_text(path: Path) -> str:
    """Empty if the system has no such file."""
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def enclosing_groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of the process's control group and of all above it, in versions 1 and 2."""
    for line in read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            # A container may see its own group mounted at the top, which the walk upwards reaches too.
            own = Path(group.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / level for level in (own, *own.parents))
