"""The operators of `com.microsoft`, against ONNX Runtime on random attributes and optional inputs."""

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

import inloco as il
from inloco._onnx.converters.microsoft import SCHEMAS
from tests.helpers.environment import seeds
from tests.helpers.microsoft_cases import DRAWS, attention, case_of, diffusion, gelus, norms, quantised
from tests.helpers.onnx_models import reference

SEEDS = seeds(4)


@pytest.mark.parametrize("operator", DRAWS)
@pytest.mark.sweep
def test_random_nodes_match_onnx_runtime(operator):
    # Other tests compare further nodes of these.
    is_halved = operator in attention.DRAWS | diffusion.DRAWS | gelus.DRAWS | norms.DRAWS | quantised.DRAWS
    for seed in SEEDS[:: 2 if is_halved else 1]:
        case = case_of(operator, seed)
        model, feeds = case.build()
        results = il.load(model).run(feeds)
        for name, expected in reference(*case.for_onnx_runtime()).items():
            result = results[name]
            assert (result.shape, result.dtype) == (expected.shape, expected.dtype), (seed, name)
            result, wide = result.astype(float), expected.astype(float)
            reach = abs(wide[np.isfinite(wide)]).max(initial=0)
            allowed = case.tolerance * reach if expected.dtype.kind == "f" else case.steps
            np.testing.assert_allclose(result, wide, 0, allowed, err_msg=f"seed {seed}, {name}")


def test_schemas_have_onnx_runtimes_operands_and_attributes():
    theirs = {f"{each.domain}.{each.name}": each for each in get_all_operator_schema()}
    assert {each.name for each in SCHEMAS.values()} == DRAWS.keys()
    for name, ours in SCHEMAS.items():
        for kind in ("inputs", "outputs"):
            mine, other = ([each.name for each in getattr(one, kind)] for one in (ours, theirs[name]))
            # Later releases append operands.
            assert mine == other[: len(mine)], name
        assert ours.attributes.keys() <= theirs[name].attributes.keys(), name
