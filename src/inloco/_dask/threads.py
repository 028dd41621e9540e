"""A task's share of the cores: as many as are left when Dask runs all the tasks that it can at once."""

import multiprocessing
import sys
import threading
import time
from functools import lru_cache
from typing import Any

import dask.config
import dask.system

from inloco._base.threads import thread_count

# Workers come and go, so the scheduler is asked again after this long.
_RECOUNT_SECONDS = 10


def threads_for(requested: int | None, chunks: int) -> int:
    return max(1, min(thread_count(requested), thread_count(None) // _tasks_at_once(chunks)))


def _tasks_at_once(chunks: int) -> int:
    # A process that has not imported it is no worker.
    if distributed := sys.modules.get("distributed"):
        try:
            worker = distributed.get_worker()
        except ValueError:
            pass
        else:
            return _threads_on_host(worker.address, int(time.monotonic() / _RECOUNT_SECONDS))
    if threading.current_thread() is threading.main_thread() and multiprocessing.parent_process() is None:
        return 1
    return min(chunks, int(dask.config.get("num_workers", None) or dask.system.CPU_COUNT))


@lru_cache(maxsize=8)
def _threads_on_host(address: str, period: int) -> int:
    """Those of all the workers on this one's machine."""
    from distributed import get_worker
    from distributed.comm.addressing import get_address_host
    from distributed.utils import sync

    worker: Any = get_worker()
    host, counts = get_address_host(address), sync(worker.loop, worker.scheduler.ncores)
    counts[address] = worker.state.nthreads
    return sum(count for other, count in counts.items() if get_address_host(other) == host)
