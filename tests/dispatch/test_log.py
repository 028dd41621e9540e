"""What the log says about traces and compilations."""

import logging
import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx import parser

import inloco as il
from inloco._dispatch import causes
from tests.helpers.processes import run_fresh

LINE = re.compile(r"(traced|compiled) (.*) in \d+\.\d ms: (.*)")


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


@pytest.fixture
def logged(caplog):
    """Makes a call, and gives the step and the cause of each line that it logs."""
    caplog.set_level(logging.INFO, "inloco")

    def call(function, *arguments, **keywords):
        caplog.clear()
        function(*arguments, **keywords)
        assert {(each.name, each.levelname) for each in caplog.records} <= {("inloco", "INFO")}
        return [LINE.fullmatch(message).group(1, 3) for message in caplog.messages]

    return call


def test_only_new_work_is_logged(logged, caplog):
    @il.jit
    def double(x):
        return x * 2

    assert logged(double, ones(9)) == [("traced", "the first call"), ("compiled", "a new trace")]
    assert [LINE.fullmatch(message)[2] for message in caplog.messages] == ["double", "double"]
    assert logged(double, ones(9)) == logged(double, ones(50)) == []


@pytest.mark.parametrize(
    ("function", "first", "second", "cause"),
    [
        (lambda x: -x, [ones(9)], [ones(9, dtype=np.int8)], "x is int8, not float32"),
        (lambda x: -x, [ones(9)], [ones(9, 9)], "x has rank 2, not 1"),
        (lambda x: -x, [ones(9, 3)], [ones(9, 20)], "x.shape[1] is 20, not 3"),
        (lambda x: -x, [ones(9)], [ones(0)], "x.shape[0] is 0, a size that is traced by itself"),
        (lambda x, k: x * k, [ones(9), 2], [ones(9), 2.0], "the type of k is float, not int"),
        (lambda x, mode: -x, [ones(9), "a"], [ones(9), "b"], "mode has the new static value 'b'"),
        (
            lambda k, x: x / int(x.shape[0]),
            [1.0, ones(9)],
            [1.0, ones(10)],
            "the guard x.shape[0] == 9 failed, as x.shape[0] is 10",
        ),
        (
            lambda x: -x if x.shape[1] > 20 else x + 1,
            [ones(9, 30)],
            [ones(9, 10)],
            "the guard x.shape[1] >= 21 failed, as x.shape[1] is 10",
        ),
        (
            lambda x: -x if x.shape[0] <= 20 else x + 1,
            [ones(9)],
            [ones(30)],
            "the guard x.shape[0] <= 20 failed, as x.shape[0] is 30",
        ),
        (
            lambda x, y: x + y,
            [ones(9), ones(9)],
            [ones(9), ones(1)],
            "the guard x.shape[0] == y.shape[0] failed, as x.shape[0] is 9 and y.shape[0] is 1",
        ),
        (
            lambda x, k: x * 2**k,
            [ones(9), 1],
            [ones(9), -1],
            "the trace relied on a number from k, which has changed",
        ),
    ],
)
def test_the_cause_of_a_trace_is_in_the_users_terms(logged, function, first, second, cause):
    jitted = il.jit(function)
    jitted(*first)
    assert logged(jitted, *second) == [("traced", cause), ("compiled", "a new trace")]


def test_the_most_similar_earlier_call_is_compared(logged):
    negate = il.jit(lambda x: -x)
    negate(ones(9)), negate(ones(9, 9, 9, dtype=np.int8))
    assert logged(negate, ones(9, 9))[0] == ("traced", "x has rank 2, not 1")


def test_a_compilation_without_a_trace_has_its_own_cause(logged):
    add, x = il.jit(lambda k, x, y: x + y), ones(9)
    add(1, x, ones(9))
    assert logged(add, 1, x, ones(18)[::2]) == [("compiled", "y has strides of another kind")]
    ((step, cause),) = logged(add, 1, x, ones(9), out=x)
    assert step == "compiled" and cause.startswith("out= ")


def test_a_captured_value_that_changes_is_named(logged):
    settings, bias = {"scale": 2.0, "password": "old"}, ones(9)
    scaled = il.jit(lambda x: x * settings["scale"] + len(settings["password"]) + bias)
    assert logged(scaled, ones(9))[0] == ("traced", "the first call")
    settings["scale"] = 3.0
    assert logged(scaled, ones(9))[0] == ("traced", "settings['scale'] has changed from 2.0 to 3.0")
    settings["password"] = "secret"
    assert logged(scaled, ones(9))[0] == ("traced", "settings['password'] has changed")
    bias = ones(9, dtype=np.float64)
    assert logged(scaled, ones(9))[0] == ("traced", "bias.dtype has changed from float32 to float64")
    assert_array_equal(scaled(ones(9)), np.full(9, 10.0))


def test_a_function_that_is_traced_in_every_call_says_why(logged):
    seen = []

    @il.jit
    def growing(x):
        seen.append(len(seen))
        return x + len(seen)

    growing(ones(9))
    assert logged(growing, ones(9))[0][1].startswith("it changes what it reads")


def test_a_program_is_traced_when_it_is_made(logged):
    programs, function = [], il.jit(lambda x: x / int(x.shape[0]))
    assert logged(lambda: programs.append(function.compile(ones(9))))[0] == ("traced", "a new program")
    programs = [function.compile(il.TensorDesc(("n",), "float32"))]
    programs[0](ones(9))
    assert logged(programs[0], ones(10))[0][1] == "the guard x.shape[0] == 9 failed, as x.shape[0] is 10"


def test_arguments_that_become_one_array_are_named(logged):
    @il.jit
    def add_to(k, x, y):
        x += y

    x = ones(9)
    add_to(1, x, ones(9))
    assert logged(add_to, 1, x, x)[0][1] in ("y is x", "x is y")


def test_a_model_is_logged_by_the_names_of_its_inputs(logged):
    model = parser.parse_model("""
        <ir_version: 8, opset_import: ["": 18]>
        choice (bool flag, float[n] x) => (float[m] z) {
            y = If(flag) <
                then_branch = yes () => (float[n] a) { a = Neg(x) },
                else_branch = no () => (float[n] b) { b = Relu(x) }
            >
            sum = ReduceSum(y) length = Cast<to=7>(sum) size = Abs(length) z = ConstantOfShape(size)
        }""")
    program = il.load(model.SerializeToString())
    assert ("traced", "a graph break leads to a new segment") in logged(program, np.array(True), ones(9))
    assert logged(program, np.array(False), ones(9))[0] == (
        "traced",
        "flag decides a size or a branch, and has changed",
    )


def test_a_call_on_dask_arrays_is_logged(logged):
    array = pytest.importorskip("dask.array").ones(18, chunks=9)
    assert logged(il.jit(lambda x: -x), array) == [("traced", "a call on Dask arrays")]


def test_the_users_text_stays_text(logged, caplog):
    class Unprintable:
        def __repr__(self):
            raise AssertionError

    def function(x, mode):
        return -x

    function.__name__ = "%d {0}\n\x1b[2J"
    jitted = il.jit(function, static="mode")
    jitted(ones(9), "a")
    assert logged(jitted, ones(9), "%s\n")[0][1] == r"mode has the new static value '%s\n'"
    assert caplog.messages[0].startswith(r"traced %d {0}\n\x1b[2J in ")
    assert logged(jitted, ones(9), Unprintable())[0][1] == "the type of mode is Unprintable, not str"
    assert logged(jitted, ones(9), 10**5000)[0][0] == "traced"


def test_no_cause_is_worked_out_while_the_log_is_off(monkeypatch, caplog):
    caplog.set_level(logging.WARNING, "inloco")
    for name in ("changed_read", "new_signature", "unserved", "new_plan"):
        monkeypatch.setattr(causes, name, lambda *_: pytest.fail("a cause was asked for"))
    mean = il.jit(lambda x, k: x / int(x.shape[0]) * k)
    for x, k in [(ones(9), 1), (ones(10), 1), (ones(10, 9), 1), (ones(10), 1.0)]:
        assert_array_equal(mean(x, k), x / int(x.shape[0]))
    assert not caplog.records


def test_importing_inloco_does_not_import_logging():
    assert run_fresh("import sys; print('logging' in sys.modules)") == ["False"]
