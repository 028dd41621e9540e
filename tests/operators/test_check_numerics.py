import json
from pathlib import Path

import numpy as np
import pytest

import inloco as il
from tests.helpers.edge_values import BFLOAT16

LINES = (
    (Path(__file__).parents[1] / "cases" / "check_numerics.jsonl").read_text(encoding="utf-8").splitlines()
)
# Recorded from TensorFlow 2.22.
CASES = [json.loads(line) for line in LINES]
pytestmark = [
    pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"]),
    pytest.mark.parametrize("signed", [False, True], ids=["v1", "v2"]),
]


@il.jit
def fused(x, message, signed):
    # Negating twice keeps every bit, and leaves the checked values nowhere in memory.
    return -il.check_numerics(-x, message, signed=signed)


def input_of(case):
    tensor = case["input"]
    dtype = BFLOAT16 if tensor["dtype"] == "bfloat16" else tensor["dtype"]
    return np.array([float(each) for each in tensor["data"]]).astype(dtype).reshape(tensor["shape"])


def test_called_directly(case, signed):
    x, text = input_of(case), case["v2" if signed else "v1"]
    if text is None:
        assert il.check_numerics(x, case["message"], signed=signed) is x
    else:
        with pytest.raises(il.NumericsError) as caught:
            il.check_numerics(x, case["message"], signed=signed)
        assert str(caught.value).startswith(text)
    assert x.tobytes() == input_of(case).tobytes()


def test_fused(case, signed):
    x, text = np.asarray(-input_of(case)), case["v2" if signed else "v1"]
    if text is None:
        result = fused(x, case["message"], signed)
        assert (result.dtype, result.shape, result.tobytes()) == (x.dtype, x.shape, x.tobytes())
    else:
        with pytest.raises(il.NumericsError) as caught:
            fused(x, case["message"], signed)
        assert str(caught.value).startswith(text)
