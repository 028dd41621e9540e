"""Damaged TFLite files end in a result or in one of our errors, under a cap on memory and time."""

import sys
from collections import Counter

import pytest

from tests.helpers.confined import Child
from tests.helpers.environment import seeds
from tests.helpers.tflite_mutants import NETWORKS, load_and_run, mutant_of, network, serialised

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap on memory")

SEEDS = seeds(600)


@pytest.fixture(scope="module")
def child():
    yield (child := Child())
    child.close()


@pytest.mark.parametrize("build", NETWORKS)
@pytest.mark.sweep
def test_the_networks_run_before_they_are_changed(child, build):
    assert child.run(load_and_run, serialised(network(build))) == ("results", None)


@pytest.mark.parametrize("build", NETWORKS)
def test_a_truncated_file_is_refused(child, build):
    contents = serialised(network(build))
    # The last bytes are the padding of a string.
    for length in [*range(12), *range(12, len(contents) - 8, 37)]:
        kind, detail = child.run(load_and_run, contents[:length])
        assert kind == "refusal", (length, detail)


def test_mutants_give_results_or_our_errors(child, swept):
    kinds, faults = Counter(), []
    for seed in swept(SEEDS):
        mutant = mutant_of(seed)
        kind, detail = child.run(load_and_run, mutant.contents)
        kinds[kind] += 1
        if kind == "fault":
            faults.append(f"seed {seed}, {mutant.story}: {detail}")
    assert not faults, "\n\n".join(faults)
    assert min(kinds["refusal"], kinds["results"]) >= kinds.total() // 10
