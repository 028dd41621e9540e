"""`check` and its fix on published models, which are downloaded on first use, against ONNX Runtime."""

import onnx
import pytest

import inloco as il
from benchmarks.published.catalogue import DETECTOR, MINILM
from tests.helpers.check_oracles import assert_describes, assert_is_fix_of, exposed, faults
from tests.helpers.environment import needs_models
from tests.helpers.onnx_models import reference

pytestmark = needs_models


def padded(batch, length):
    feeds = MINILM.feeds(batch, length)
    feeds["attention_mask"][-1, length // 2 :] = 0
    return feeds


@pytest.mark.parametrize(
    ("model", "make", "sizes", "other_sizes", "constant"),
    [
        (MINILM, padded, (2, 24), (3, 37), "/Constant_1"),
        (DETECTOR, DETECTOR.feeds, (1, 3, 192, 384), (1, 3, 256, 448), "batch_norm_0.w_2"),
    ],
    ids=["minilm", "ocr-detector"],
)
def test_the_constant_is_named_and_the_model_is_mended(model, make, sizes, other_sizes, constant, tmp_path):
    path, feeds, out = model.fetch(), make(*sizes), tmp_path / "fixed.onnx"
    result, source = il.check(path, feeds, dtype="float16", fix=out), onnx.load(path)
    assert faults(result) == [("overflow", constant), ("tolerance", result.outputs[0].name)]
    tensors = reference(exposed(source), feeds)
    for record in result.nodes:
        assert_describes(record.statistics, [tensors[record.tensor]], 1e-3, record.tensor)
    assert result.fix.narrow_share >= 0.9 and len(result.fix.kept) <= 1
    for each in (feeds, make(*other_sizes)):
        assert_is_fix_of(source, out, each)
