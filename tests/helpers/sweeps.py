"""A test that is marked `sweep` has many like cases. A quick run takes a fixed quarter of them, or fewer."""

import math
import os
import zlib
from collections import Counter

import pytest

_ONE_IN = 4


def pytest_addoption(parser):
    parser.addoption(
        "--thorough", action="store_true", help="leave out no case of a sweep, and no test marked thorough"
    )


def pytest_configure(config):
    config.addinivalue_line(
        "markers",
        "sweep(name, one_in=4): without --thorough, only some of its cases run. Tests may share a name",
    )
    config.addinivalue_line("markers", "thorough: it cannot be made short, so only --thorough runs it")


def _takes_all(config):
    is_chosen = config.getoption("keyword") or any("::" in each for each in config.args)
    return config.getoption("--thorough") or is_chosen or "INLOCO_TEST_SEEDS" in os.environ


def pytest_collection_modifyitems(config, items):
    if _takes_all(config):
        return
    counts, left_out = Counter(), {each for each in items if each.get_closest_marker("thorough")}
    # In an order that has nothing to do with that of the parameters.
    for item in sorted(items, key=lambda each: zlib.crc32(each.name.encode())):
        if mark := item.get_closest_marker("sweep"):
            # A device that is absent must not use up another's share.
            device = item.callspec.params["device"] if "device" in item.fixturenames else None
            sweep = mark.args or item.function, device
            if counts[sweep] % mark.kwargs.get("one_in", _ONE_IN):
                left_out.add(item)
            counts[sweep] += 1
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [each for each in items if each not in left_out]


@pytest.fixture(scope="session")
def is_thorough(pytestconfig):
    return _takes_all(pytestconfig)


@pytest.fixture
def swept(is_thorough):
    """Gives the seeds that this run takes, for a test that judges them together."""
    return lambda seeds: seeds if is_thorough else seeds[: math.ceil(len(seeds) / _ONE_IN)]
