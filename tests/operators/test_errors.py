"""Bad arguments give our own errors, which name the operator and the line."""

import inspect

import numpy as np
import pytest

import inloco as il

REFUSALS = [
    ("il.add(x, x.T)", il.ShapeError, r"add at .*\(2, 5\) and \(5, 2\) do not broadcast"),
    ("il.add(x)", il.ArgumentError, "add at .*'b'"),
    ("il.add(x, 'one')", il.DTypeError, "add at "),
    ("il.maximum(x, 1j)", il.DTypeError, "maximum at "),
    ("il.exp(x, base=2)", il.ArgumentError, "exp at .*base"),
    ("il.subtract(x > 0, x > 1)", il.DTypeError, "subtract at .*bool"),
    ("il.left_shift(x, 1)", il.DTypeError, "left_shift at .*float32"),
    ("il.bitwise_and(x, il.cast(x, 'float64'))", il.DTypeError, "float32.*float64"),
    ("il.cast(x, 'float8')", il.DTypeError, "cast at .*float8"),
    ("il.bitcast(x, 'int16')", il.DTypeError, "differ in width"),
    ("il.gelu(x, 'fast')", il.ArgumentError, "gelu at .*'fast'"),
    ("il.reshape(x, (3, -1))", il.ShapeError, r"\(2, 5\) cannot become \(3, -1\)"),
    ("il.reshape(x, (-1, -1))", il.ShapeError, "cannot become"),
    ("il.reshape(x, (2.0, 5))", il.ArgumentError, "2.0 is not a whole number"),
    ("il.transpose(x, (0,))", il.ShapeError, "transpose at "),
    ("il.sum(x, (1, -1))", il.ArgumentError, "sum at .*twice"),
    ("il.softmax(x, 2)", il.ShapeError, "softmax at .*axis 2"),
    ("il.squeeze(x, 0)", il.ShapeError, "size 1"),
    ("il.broadcast_to(x, (5,))", il.ShapeError, "does not broadcast"),
    ("il.tile(x, -1)", il.ShapeError, "negative"),
    ("il.max(x[:0], 0)", il.ShapeError, "max at .*empty"),
    ("il.argmin(x[:0])", il.ShapeError, "argmin at .*empty"),
    ("il.concatenate([])", il.ArgumentError, "at least one"),
    ("il.concatenate([x, x.T])", il.ShapeError, r"\(2, 5\) and \(5, 2\)"),
    ("il.stack([x, x[:1]])", il.ShapeError, r"stack at .*\(2, 5\) and \(1, 5\)"),
    ("il.split(x, 2, 1)", il.ShapeError, "2 equal parts"),
    ("il.pad(x, 1, 'mirror')", il.ArgumentError, "pad at .*'mirror'"),
    ("il.pad(x, (1, 2, 3))", il.ShapeError, "pad_width"),
    ("il.pad(x, (-2, -1))", il.ShapeError, "crop more"),
    ("il.pad(x[:0], 1, 'edge')", il.ShapeError, "empty axis"),
    ("il.pad(x, 1, constant_values=(1, 2, 3))", il.ShapeError, "constant_values"),
    ("il.matmul(x, x)", il.ShapeError, r"matmul at .*inner sizes of \(2, 5\) and \(2, 5\)"),
    ("il.matmul(x[:, None], np.ones((3, 5, 1)))", il.ShapeError, r"\(2, 1, 5\) and \(3, 5, 1\)"),
    ("il.matmul(x, 2)", il.ShapeError, "at least one axis"),
    ("il.take(x, x)", il.DTypeError, "indices must be integers"),
    ("il.take_along_axis(x, [0])", il.ShapeError, "rank"),
]
TRACED_REFUSALS = [
    ("x[2]", il.BoundsError, "index at .*2"),
    ("x[0, 0, 0]", il.BoundsError, "too many"),
    ("x[..., ...]", il.BoundsError, "ellipsis"),
    ("x[::0]", il.ArgumentError, "step"),
    ("x[0.5]", il.DTypeError, "integer"),
    ("x[x > 0].squeeze()", il.UnsupportedError, "where"),
    ("np.i0(x)", il.UnsupportedError, "i0 at "),
    ("np.sum(x, where=x)", il.DTypeError, "sum at .*where= takes bools"),
    ("np.subtract.reduce(x)", il.UnsupportedError, "subtract.reduce at "),
    ("x.max(where=x > 0)", il.ArgumentError, "max at .*needs initial="),
    ("x.ravel('K')", il.UnsupportedError, "order='K'"),
    ("x.flat", il.UnsupportedError, "flat at "),
    ("x.astype('int8', casting='same_kind')", il.DTypeError, "float32 cannot be cast to int8"),
    ("np.add(x, x, dtype='int8')", il.DTypeError, "add at .*int8"),
    ("x.clip(0, min=1)", il.ArgumentError, "twice"),
    ("x.sum(axes=0)", il.ArgumentError, "axes"),
]


@pytest.mark.parametrize(("expression", "error", "text"), REFUSALS)
def test_refusal_on_arrays(expression, error, text):
    with pytest.raises(error, match=text):
        eval(expression, {"il": il, "np": np, "x": np.ones((2, 5), "float32")})


@pytest.mark.parametrize(("expression", "error", "text"), REFUSALS + TRACED_REFUSALS)
def test_refusal_when_tracing(expression, error, text):
    with pytest.raises(error, match=text):
        il.jit(lambda x: eval(expression, {"il": il, "np": np, "x": x}))(np.ones((2, 5), "float32"))


OPERATORS = [name for name in il.__all__ if "._operators." in getattr(getattr(il, name), "__module__", "")]


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
@pytest.mark.parametrize("group", range(8))
@pytest.mark.sweep
def test_nonsense_in_any_parameter_never_gives_a_foreign_error(group):
    usual = {"dtype": "int32", "shape": (2, 2), "indices": [[0]], "axis": 0, "axis1": 0, "axis2": 1}
    usual |= {"source": 0, "destination": 1, "reps": 2, "pad_width": 1, "indices_or_sections": 2}
    usual |= {"subscripts": "ij->j"}
    names = OPERATORS[group::8]

    def trace(x):
        foreign, refused = [], []
        nonsense = [
            None,
            "text",
            1.5,
            -7,
            2**70,
            np.nan,
            1j,
            (),
            [[1], [2, 3]],
            {},
            {1: "a"},
            object,
            x,
            x > 0,
        ]
        nonsense += [np.ones((2, 2, 2)), np.array(["a"]), slice(1), [None], x[0, 0], x[:0]]
        for name in names:
            parameters = inspect.signature(getattr(il, name)).parameters
            required = {
                each: usual.get(each, [x, x] if each == "arrays" else x)
                for each, parameter in parameters.items()
                if parameter.default is parameter.empty
            }
            for parameter in parameters:
                for value in nonsense:
                    given = required | {parameter: value}
                    listed = [given.pop("subscripts"), given.pop("operands")] if name == "einsum" else []
                    try:
                        getattr(il, name)(*listed, **given)
                    except il.InlocoError:
                        refused.append(name)
                    except Exception as error:
                        foreign.append(f"{name}({parameter}={value!r}): {error!r}")
        # A run would fail on the nonsensical indices.
        raise EOFError(foreign, refused)

    with pytest.raises(EOFError) as ended:
        il.jit(trace)(np.ones((2, 2), "float32"))
    foreign, refused = ended.value.args
    assert set(refused) == set(names)
    assert not foreign, "\n".join(foreign)
