"""The options that `jit` and `load` share."""

from dataclasses import dataclass

from inloco._base.errors import DeviceError
from inloco._runtime.threads import check_threads


@dataclass(frozen=True)
class Options:
    threads: int | None = None
    device: str = "cpu"

    def __post_init__(self) -> None:
        check_threads(self.threads)
        if self.device != "cpu":
            raise DeviceError(f"there is no device {self.device!r}; inloco runs on 'cpu'")
