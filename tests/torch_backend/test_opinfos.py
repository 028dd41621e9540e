"""The table of converters against PyTorch's own OpInfo samples, forward and backward."""

import logging
import os
import re
from pathlib import Path

import pytest
import torch

from inloco._base.errors import UnsupportedError
from inloco._torch.aten import CONVERTERS
from tests.helpers.environment import seeds
from tests.torch_backend.opinfo_names import INFOS
from tests.torch_backend.opinfos import accepts, all_cases, batches, case_for, check, entries_reached

pytestmark = pytest.mark.filterwarnings("ignore")

# Each seed takes one more sample of each OpInfo.
SEEDS = seeds(1)
GROUPS = 32
# A search takes all OpInfos, and any other run some of them.
TAKEN = range(0, GROUPS, 1 if "INLOCO_TEST_SEEDS" in os.environ else 4)
# All that a sample may leave to eager PyTorch: each reason, with the operators that give it.
DECLINED = {
    "it has no converter": "linspace",
    "with an alpha of 0, its kernels differ on whether a NaN counts": "addbmm addmm addmv baddbmm",
    "it may read its operand's storage beyond the operand": "as_strided as_strided_scatter",
    "a number does not fit its type": "add sub index_add",
    "it takes floats": "avg_pool2d avg_pool3d",
    "it takes floats, and weights that are not empty": "convolution convolution_backward",
}


@pytest.fixture(autouse=True)
def silent_logs():
    """Formatting PyTorch's logs for pytest takes longer than the tests."""
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


def assert_compiled(cases):
    for is_symbolic in (False, True):
        for batch in batches([case for case in cases if case.variant.is_symbolic == is_symbolic]):
            for operator, reason in check(batch):
                assert operator.split(".")[1] in DECLINED.get(reason, "").split(), f"{operator} ran in eager"


@pytest.mark.sweep(one_in=8)
@pytest.mark.parametrize("group", TAKEN)
@pytest.mark.parametrize("seed", SEEDS)
def test_seeded_samples(seed, group):
    assert_compiled([case for info in INFOS[group::GROUPS] if (case := case_for(info, seed))])


@pytest.mark.slow
@pytest.mark.parametrize("info", INFOS, ids=lambda info: info.full_name)
def test_all_samples(info):
    assert_compiled(all_cases(info))


@pytest.mark.slow
def test_samples_reach_each_entry():
    # PyTorch traces the samples of `true_divide` as `div`, which has the same converter.
    missed = sorted(CONVERTERS.keys() - entries_reached(INFOS) - {"true_divide"})
    assert not missed, " ".join(missed)


@pytest.mark.slow
@pytest.mark.parametrize("group", range(4))
def test_bad_samples_are_refused(group):
    infos = [info for info in INFOS if info.error_inputs_func][group::4]
    assert accepts(infos[0], case_for(infos[0], 0).sample, is_compiled=True)
    for info in infos:
        for bad in (each.sample_input for each in info.error_inputs("cpu")):
            if "out" not in bad.kwargs and not accepts(info, bad, is_compiled=False):
                assert not accepts(info, bad, is_compiled=True), f"{info.full_name} takes {bad}"


def _decline(x):
    raise UnsupportedError("it declines")


@pytest.mark.parametrize(
    ("converter", "message"), [(_decline, "ran in eager"), (lambda x: x, "tensor 0 has")]
)
def test_a_faulty_converter_is_noticed(converter, message, monkeypatch):
    monkeypatch.setitem(CONVERTERS, "neg", converter)
    (info,) = (each for each in INFOS if each.name == "neg")
    with pytest.raises(AssertionError, match=message):
        assert_compiled([case for case in all_cases(info) if case.variant.dtype == torch.float64][:1])


def test_the_manual_lists_the_table():
    page = (Path(__file__).parents[2] / "docs" / "pytorch.md").read_text(encoding="utf-8")
    table = page.partition("| Group | ATen's operators |")[2].partition("\n\n")[0]
    assert set(re.findall(r"`(.+?)`", table)) == {key.partition(".")[0] for key in CONVERTERS}
