"""The operators that ONNX Runtime's optimisers write: checked runs, open sizes, and invalid nodes."""

from dataclasses import replace

import numpy as np
import pytest

import inloco as il
from inloco._onnx.outline import outline_of
from inloco._onnx.work import multiply_adds
from tests.helpers.microsoft_cases import case_of, diffusion, fused, gelus, norms
from tests.helpers.microsoft_cases.case import Case, Weight
from tests.helpers.onnx_models import reference

OPERATORS = [*diffusion.DRAWS, *fused.DRAWS, *gelus.DRAWS, *norms.DRAWS]


def ones(*shape):
    return np.ones(shape, np.float32)


def embedding(ids, **attributes):
    tables = [Weight(ones(5, 4)), Weight(ones(3, 4)), None, Weight(ones(4)), Weight(ones(4))]
    return Case("EmbedLayerNormalization", [np.int32(ids), None, *tables], attributes)


# Gelu makes a NaN of no number.
@pytest.mark.parametrize("operator", [each for each in OPERATORS if each != "Gelu"])
@pytest.mark.sweep
def test_a_checked_run_on_open_sizes_is_right_and_blames_the_node(operator):
    case = case_of(operator, 1)
    case = replace(case, operands=[getattr(each, "values", each) for each in case.operands])
    model, feeds = case.build()
    for axis, size in enumerate(model.graph.input[0].type.tensor_type.shape.dim):
        size.dim_param = f"size{axis}"
    program = il.load(model, check_numerics="nan")
    np.testing.assert_allclose(program.run(feeds)["y"], reference(*case.for_onnx_runtime())["y"], atol=1e-5)
    infinite = {name: x * np.inf if x.dtype.kind == "f" else x for name, x in feeds.items()}
    with pytest.raises(il.NumericsError, match=rf"com\.microsoft\.{operator} at node 'culprit' made NaN"):
        program.run(infinite)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case("BiasGelu", [ones(2, 3), ones(1)]), r"bias must have shape \(3,\)"),
        (Case("BiasSplitGelu", [ones(1, 2, 3), ones(3)]), "does not split into halves"),
        (Case("SkipLayerNormalization", [ones(2, 3, 4), ones(2, 1, 4), ones(4)]), "skip must have shape"),
        (Case("SkipLayerNormalization", [ones(4), ones(4), ones(4)]), "must have rank 2 or 3, not 1"),
        (Case("FusedMatMul", [ones(2, 2), ones(2, 2)], {"transBatchA": 1}), "equal ranks from 3"),
        (Case("FusedGemm", [ones(2, 2), ones(2, 2)], {"activation": "Elu"}), "'activation_alpha'"),
        (Case("FusedConv", [ones(1, 1, 2), ones(1, 1, 1)], {"activation": "Erf"}), "must be one of"),
        (Case("FusedConv", [ones(1, 1, 2), ones(1, 1, 1)], {"activation": "Clip"}), "2 activation_params"),
        (Case("FusedConv", [ones(1, 1, 2), ones(1, 1, 1), None, ones(1, 1, 1)]), "Z must have shape"),
        (embedding([[0, 1, 2, 3]]), "is longer than position_embedding"),
        (embedding([[0]], epsilon=-1.0), "must be at least 0"),
    ],
    ids=lambda each: getattr(each, "operator", ""),
)
def test_an_invalid_node_is_refused(case, message):
    with pytest.raises(il.ModelError, match=message):
        il.load(case.build()[0])


@pytest.mark.parametrize(
    ("case", "size", "each"),
    [
        (Case("FusedMatMul", [ones(5, 2, 3), ones(2, 5, 7)], {"transA": 1, "transBatchA": 1}), 2 * 3 * 7, 5),
        (Case("NhwcConv", [ones(1, 3, 3, 5), ones(7, 2, 2, 5)]), 2 * 2 * 7, 2 * 2 * 5),
        (Case("Attention", [ones(1, 3, 5), ones(5, 12), ones(12)], {"num_heads": 2}), 3 * 4, 3 * 5 + 2 * 3),
        (Case("MultiHeadAttention", [ones(1, 3, 4), *ones(2, 1, 5, 4)], {"num_heads": 2}), 3 * 4, 2 * 5),
    ],
    ids=lambda each: getattr(each, "operator", ""),
)
def test_multiply_adds_are_counted_for_each_element_of_the_result(case, size, each):
    (node,) = outline_of(case.build()[0], ()).block.nodes
    assert multiply_adds(node, case.operands, [ones(size)]) == size * each


@pytest.mark.parametrize(
    ("operator", "shape", "addend", "attributes", "expected"),
    [
        ("FusedMatMul", (1, 1), None, {"alpha": 0.25}, -(2**15)),
        ("FusedGemm", (1, 1), None, {"activation": "LeakyRelu", "activation_alpha": 0.25}, -(2**15)),
        ("FusedConv", (1, 1, 1), 2**15, {"activation": "LeakyRelu", "activation_params": [0.5]}, -3 * 2**14),
    ],
)
def test_sums_beyond_float16_are_not_rounded_on_the_way(operator, shape, addend, attributes, expected):
    values = [-(2**9), 2**8, *([None, addend] if addend else [])]
    operands = [value and np.full(shape, value, np.float16) for value in values]
    model, feeds = Case(operator, operands, attributes).build()
    result = il.load(model).run(feeds)["y"]
    np.testing.assert_array_equal(result, np.full(shape, expected, np.float16), strict=True)


def test_a_transposed_matrix_times_a_vector():
    """ONNX Runtime ignores `transA` here."""
    operands = [Weight(np.float32([[1, 2], [3, 4]])), Weight(np.float32([1, 10]))]
    model, _ = Case("FusedMatMul", operands, {"transA": 1, "transB": 1}).build()
    assert il.load(model)().tolist() == [31, 42]


def test_every_activation_after_a_gemm_and_a_convolution():
    x, unit, settings = (
        np.linspace(-4, 4, 9, dtype=np.float32),
        ones(1, 1),
        {"alpha": 0.3, "beta": 0.6, "gamma": 2.0},
    )
    cases = [
        Case(
            "FusedGemm",
            [Weight(x[:, None]), Weight(unit)],
            {"activation": name} | {f"activation_{each}": settings[each] for each in names},
        )
        for name, names in fused.AFTER_GEMM.items()
    ] + [
        Case(
            "FusedConv",
            [Weight(x[None, None]), Weight(unit[None])],
            {"activation": name, "activation_params": values},
        )
        for name, values in fused.AFTER_CONV.items()
    ]
    for case in cases:
        model, _ = case.build()
        np.testing.assert_allclose(
            il.load(model)(), reference(model, {})["y"], atol=1e-6, err_msg=str(case.attributes)
        )


def test_an_id_outside_its_table_fails_the_run():
    program = il.load(embedding([[0, 1]]).build()[0])
    for wrong in (-1, 5):
        with pytest.raises(il.BoundsError, match=f"EmbedLayerNormalization.*{wrong}"):
            program(np.int32([[0, wrong]]))
