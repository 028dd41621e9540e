"""`check` on random graphs, against ONNX's evaluator on the float32 model and on a converted one."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import inloco as il
from inloco._base.dtypes import as_dtype
from tests.helpers.check_oracles import assert_describes, by_tensor, evaluated
from tests.helpers.environment import seeds

SEEDS = seeds(16)
# Every runtime rounds these correctly, so the oracle's bits are ours.
UNARY = ("Abs", "Neg", "Sqrt", "Transpose", "Floor")
BINARY = ("Add", "Sub", "Mul", "Mul", "Div")


def random_model(seed, dtype):
    """The same graph and numbers for each type."""
    random = np.random.default_rng(seed)
    code, names, nodes = helper.np_dtype_to_tensor_dtype(dtype), ["x", "w0", "w1"], []

    def values():
        return (random.standard_normal((4, 4)) * 10.0 ** random.integers(-6, 6)).astype(np.float32)

    with np.errstate(over="ignore"):
        weights = [numpy_helper.from_array(values().astype(dtype), name) for name in names[1:]]
        sets = [{"x": values().astype(dtype)} for _ in range(2)]
    for number in range(8):
        operator = random.choice(UNARY + BINARY * 2)
        operands = [names[-1], random.choice(names)][: 1 + (operator in BINARY)]
        if operator == "Sqrt" and seed % 4:
            operator = "Abs"
        nodes.append(helper.make_node(operator, random.permutation(operands), [f"t{number}"]))
        names.append(f"t{number}")
    x, y = (helper.make_tensor_value_info(name, code, (4, 4)) for name in ("x", names[-1]))
    graph = helper.make_graph(nodes, "random", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10), sets


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.sweep
def test_random_graph(seed, tmp_path):
    dtype, out = as_dtype("bfloat16" if seed % 3 == 2 else "float16"), tmp_path / "fixed.onnx"
    (model, sets), (converted, narrow_sets) = (
        random_model(seed, each) for each in (as_dtype("float32"), dtype)
    )
    exact = [evaluated(model, each) for each in sets]
    narrow = [evaluated(converted, each) for each in narrow_sets]
    result = il.check(model, sets, dtype=dtype, fix=out)

    for record in result.nodes:
        assert_describes(record.statistics, [each[record.tensor] for each in exact], name=record.tensor)
        assert_describes(record.converted, [each[record.tensor] for each in narrow], name=record.tensor)
    is_finite = all(np.isfinite(each[node.tensor]).all() for each in exact for node in result.nodes)
    assert is_finite == all(each.trouble not in ("nan", "inf") for each in result.faults)
    if not is_finite:
        return

    # The first tensor to break is a cause, or is broken by one that has been named.
    records = by_tensor(result)
    broken = [each for each in records.values() if each.converted and each.converted.nan + each.converted.inf]
    assert all(each.verdict != "clean" for each in broken)
    assert not broken or any(each.subject != "output" for each in result.faults)

    def error(runs):
        right, got = (np.array([each["t7"] for each in both], np.float64) for both in (exact, runs))
        worst = np.sqrt(np.mean((got - right) ** 2, (1, 2))).max()
        return worst / (np.sqrt(np.mean(right**2)) or 1) if np.isfinite(worst) else np.inf

    assert result.outputs[0].error == pytest.approx(error(narrow), rel=1e-4)
    onnx.checker.check_model(out, full_check=True)
    fixed = [evaluated(onnx.load(out), each) for each in sets]
    assert result.fix.error == pytest.approx(error(fixed), rel=1e-4, abs=1e-7) and error(fixed) <= 0.01
    assert all(np.isfinite(each).all() for run in fixed for each in run.values() if each is not None)
