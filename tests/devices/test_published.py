"""Published models on a GPU, against the processor's back end. INLOCO_TEST_MODELS=1 downloads them."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import inloco as il
from benchmarks.published.catalogue import BLAZEFACE, MINILM
from tests.helpers.environment import needs_models

pytestmark = needs_models


@pytest.mark.parametrize(
    ("model", "sizes"),
    [(MINILM, (2, 37)), pytest.param(BLAZEFACE, (1, 128, 128, 3), marks=pytest.mark.slow)],
    ids=["minilm", "blazeface"],
)
def test_a_model_matches_the_processor(device, model, sizes):
    feeds = model.feeds(*sizes)
    actual, expected = (il.load(model.fetch(), device=each).run(feeds) for each in (device, "cpu"))
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, 0, 1e-5 * np.ptp(values), strict=True)


def test_a_planted_nan_is_blamed_on_the_same_node(device):
    model = onnx.load(MINILM.fetch())
    # A negative epsilon, in one norm alone, makes its square root a NaN.
    name = "/encoder/layer.3/output/LayerNorm/"
    (addition,) = (node for node in model.graph.node if node.name == f"{name}Add")
    model.graph.initializer.append(numpy_helper.from_array(np.float32(-1e6), "planted"))
    addition.input[1] = "planted"
    for each in (device, "cpu"):
        with pytest.raises(il.NumericsError) as caught:
            il.load(model, device=each, check_numerics=True).run(MINILM.feeds(1, 16))
        assert (caught.value.origin, caught.value.index, caught.value.kind) == (
            f"{name}Sqrt",
            (0, 0, 0),
            "nan",
        )
