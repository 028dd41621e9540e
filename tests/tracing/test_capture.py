"""A jitted function reads globals, closures, attributes and items as plain Python would, in every call."""

import collections
import configparser
import contextlib
import contextvars
import dataclasses
import enum
import functools
import gc
import heapq
import itertools
import logging
import math
import os
import pickle
import random
import threading
import tracemalloc
import types
import weakref
from random import uniform

import cloudpickle
import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
from numpy.testing import assert_allclose, assert_array_equal

import inloco as il

X = np.float32([1, 2, 3])
GAIN, TABLE = 2.0, np.float32([1, 2, 3])


def traces():
    return il.stats()["traces"]


def follows(function, change, *arguments):
    """Gives the traces that the last change took."""
    jitted, arguments, results = il.jit(function), arguments or (X,), []
    for turn in range(4):
        results.append(np.array(function(*arguments)))
        before = traces()
        result = jitted(*arguments)
        made = traces() - before
        assert_allclose(result, results[-1], rtol=1e-6, strict=True)
        before = traces()
        assert_array_equal(jitted(*arguments), result)
        assert traces() == before
        change(turn + 1)
    assert not np.array_equal(results[0], results[-1])
    return made


def scaled(x):
    return x * GAIN + TABLE


def test_globals_are_current_through_helpers(monkeypatch):
    def change(turn):
        monkeypatch.setitem(globals(), "GAIN", 2.0 + turn)
        monkeypatch.setitem(globals(), "TABLE", TABLE + 1)

    assert follows(lambda x: scaled(x) + 1, change) == 0


def test_a_helper_or_a_built_in_can_be_replaced():
    namespace = {"helper": np.sin}
    exec("def function(x): return abs(helper(x))", namespace)
    steps = [{"helper": lambda x: -x}, {"helper": np.cos}, {"abs": lambda x: x * 3}, {}]
    follows(namespace["function"], lambda turn: namespace.update(steps[turn - 1]))


@pytest.mark.parametrize(
    "source",
    [
        "x + w[0]",
        "x @ (w * 2).T",
        "x + np.exp(-w).sum(0)",
        "x + il.relu(w)[1]",
        "x * w[0, 1] / w.shape[0]",
        "x + np.stack([row for row in w])[::-1][0]",
        "x + sum(each for each in [w, w])[0]",
        "x + sum({'a': w}.values())[0]",
        "x + functools.reduce(np.add, map(np.sqrt, (w, w)))[0]",
        "w[np.argsort(x)]",
        "x + np.asarray(w, dtype=np.float32)[0]",
        "x + np.ascontiguousarray(w.T)[0]",
        "x + np.array(w)[0]",
        "x + il.jit(lambda: w * 2)()[0]",
        "w",
    ],
)
@pytest.mark.parametrize("is_writeable", [True, False])
def test_an_array_is_read_where_it_lies(source, is_writeable):
    memory = np.float32([[2, 1, 0], [1, 3, 1], [0, 1, 4]])
    w = memory.view()
    w.flags.writeable = is_writeable
    function = eval(f"lambda w: lambda x: {source}")(w)
    assert follows(function, lambda turn: np.add(memory, np.eye(3, dtype="f") + 1, out=memory)) == 0


@pytest.mark.parametrize(
    "source",
    [
        "x @ np.linalg.inv(w * 2)",
        "x if w[0, 0] > 4 else -x",
        "x * float(w.sum())",
        "x * w.tolist()[0][0]",
        "x * math.sqrt(w[0, 0])",
        "x * len(f'{w.max() ** 4:.0f}')",
        "x[: w.astype(int)[0, 2]].sum() + x",
        "x * w[w > 1].sum()",
        "x * w.diagonal()",
    ],
)
def test_python_may_look_at_a_captured_array(source):
    w = np.float32([[2, 1, 0], [1, 3, 1], [0, 1, 4]])
    follows(eval(f"lambda w: lambda x: {source}")(w), lambda turn: np.add(w, np.eye(3, dtype="f") + 1, out=w))


def test_a_captured_array_is_not_copied():
    weights = np.zeros(1 << 20, np.float32)
    jitted = il.jit(lambda x: x + weights)
    jitted(X[:1])
    reference, weights = weakref.ref(weights), np.ones(1 << 20, np.float32)
    gc.collect()
    assert reference() is None
    assert jitted(X[:1])[-1] == 2


def test_sizes_that_change_stop_costing_traces():
    state = types.SimpleNamespace(table=np.ones((5, 3), np.float32))

    def change(turn):
        state.table = np.ones((5 + turn, 3), np.float32)

    assert follows(lambda x: (x * state.table).sum(0) + state.table.shape[0], change) == 0


@pytest.mark.parametrize("kind", [float, int, np.float32, np.int64])
@pytest.mark.parametrize(
    "source", ["x * k", "x * (1 - k**2)", "x + k if isinstance(k, (int, np.floating)) else x - k"]
)
def test_numbers_that_change_stop_costing_traces(kind, source):
    namespace = {"np": np, "k": kind(1)}
    assert (
        follows(eval(f"lambda x: {source}", namespace), lambda turn: namespace.update(k=kind(turn + 1))) == 0
    )


@pytest.mark.parametrize(
    "source",
    [
        "x if k > 2 else -x",
        "sum(x for _ in range(k))",
        "x * {'1': 1, '2': 5}.get(str(k), 7)",
        "x * {'w1': 1, 'w2': 5}.get(f'w{k}', 7)",
        "x * {1: 1, 2: 5}.get(k, 7)",
        "x * [1, 5, 7, 9, 11][k]",
        "x * (k in (2, 4))",
        "np.tile(x, k).sum() + x",
        "x * len('%d' % k**3)",
        "x * np.arange(k, dtype='f').sum()",
    ],
)
def test_python_may_look_at_a_number_that_changes(source):
    namespace = {"np": np, "k": 1}
    follows(eval(f"lambda x: {source}", namespace), lambda turn: namespace.update(k=turn + 1))


class Mode(enum.Enum):
    UP, DOWN = 1, 2


class Base:
    offset = 1.0

    def __call__(self, x):
        return x + self.offset


class Dense(Base):
    def __init__(self, gain):
        self.weights, self.mode = np.full(3, gain, np.float32), Mode.UP

    @property
    def doubled(self):
        return self.weights * GAIN

    def __call__(self, x):
        return super().__call__(x * self.doubled if self.mode is Mode.UP else x - self.weights)


class Stack:
    __slots__ = ("layers",)

    def __init__(self, *layers):
        self.layers = list(layers)

    def __iter__(self):
        return iter(self.layers)

    def __len__(self):
        return len(self.layers)

    def __getattr__(self, name):
        return getattr(self.layers[0], name)

    def __rmul__(self, other):
        return other * self.weights

    def forward(self, x):
        for number, layer in enumerate(self):
            x = layer(x) + number
        return x / len(self) + self.weights + 2 * self


@pytest.mark.parametrize(
    "change",
    [
        lambda model, turn, patch: model.layers[1].weights.fill(turn + 3),
        lambda model, turn, patch: setattr(model.layers[0], "weights", X * turn),
        lambda model, turn, patch: setattr(model.layers[1], "offset", 2.0 + turn),
        lambda model, turn, patch: patch.setattr(Base, "offset", 2.0 + turn),
        lambda model, turn, patch: patch.setattr(
            Dense, "doubled", property(lambda self: self.weights + turn)
        ),
        lambda model, turn, patch: patch.setattr(Base, "__call__", lambda self, x: x * turn),
        lambda model, turn, patch: patch.setitem(globals(), "GAIN", 3.0 + turn),
        lambda model, turn, patch: setattr(model.layers[0], "mode", [Mode.UP, Mode.DOWN][turn % 2]),
        lambda model, turn, patch: model.layers.append(Dense(turn)),
        lambda model, turn, patch: model.layers.reverse(),
    ],
)
@pytest.mark.parametrize("is_argument", [False, True])
def test_objects_are_followed_through_their_methods(change, is_argument, monkeypatch):
    model = Stack(Dense(2), Dense(3))
    arguments = (model, X) if is_argument else (X,)
    follows(
        Stack.forward if is_argument else model.forward,
        lambda turn: change(model, turn, monkeypatch),
        *arguments,
    )


def test_objects_of_one_class_share_a_trace():
    apply = il.jit(lambda layer, x: layer(x))
    apply(Dense(1), X)
    before = traces()
    assert_array_equal(apply(Dense(5), X), X * 5 * GAIN + 1)
    assert traces() == before


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Settings:
    gain: float
    table: np.ndarray


@pytest.mark.parametrize(
    ("make", "source"),
    [
        (lambda w, k: {"w": w, "k": k}, "x * c['w'] + c.get('k') + c.get('none', 1)"),
        (lambda w, k: {"w": w, "k": k}, "(lambda w, k: x * w + k)(**c)"),
        (lambda w, k: {"w": w, "k": k}, "sum(x * value for _, value in c.items())"),
        (lambda w, k: {"w": w, k: 1}, "x * c['w'] if 1.0 not in c else x"),
        (lambda w, k: [w, k], "x * c[0] + c[-1]"),
        (lambda w, k: [w, k], "np.add(*c) + x"),
        (lambda w, k: [w] * int(k), "x + np.stack(c).sum(0) / len(c)"),
        (lambda w, k: [w] * int(k - 1), "x + 1 if c else x"),
        (lambda w, k: [k, 1.0, 2.0], "x * c"),
        (lambda w, k: [[k], [1.0]], "x * np.sum(c)"),
        (lambda w, k: [(w, k), (w, 1.0)], "sum(x * a + b for a, b in c)"),
        (lambda w, k: {k}, "x * max(c)"),
        (Pair, "x * c.left + c[1]"),
        (lambda w, k: Settings(k, w), "x * c.table + c.gain"),
        (lambda w, k: Settings(k, w), "x * dataclasses.replace(c, gain=1).table + vars(c)['gain']"),
        (lambda w, k: Settings(k, w), "x * dataclasses.asdict(c)['table']"),
        (lambda w, k: Settings(k, w), "x * __import__('operator').attrgetter('gain')(c)"),
        (
            lambda w, k: types.SimpleNamespace(**{"w" * int(k): w}),
            "x * getattr(c, 'ww', 5) + hasattr(c, 'w')",
        ),
        (lambda w, k: collections.ChainMap({"w": w}, {"k": k}), "x * c['w'] + c['k']"),
        (lambda w, k: collections.deque([w, k]), "x * c[0] + c[1]"),
        (lambda w, k: functools.partial(np.multiply, w), "c(x)"),
        (lambda w, k: lambda x, gain=k: x * gain + w, "c(x)"),
        (lambda w, k: w.dot, "x * c(np.ones(3, np.float32))"),
        (lambda w, k: np.poly1d([k, 1]), "x * np.float32(c(2.0))"),
        (lambda w, k: np.matrix(w), "x * np.float32((c * c.T)[0, 0])"),
        (lambda w, k: w.astype(complex), "x * np.abs(c).astype('f')"),
    ],
)
@pytest.mark.filterwarnings("ignore:the matrix subclass")
def test_what_holds_arrays_and_numbers_is_current(make, source):
    namespace = {"np": np, "dataclasses": dataclasses, "c": make(X.copy(), 1.0)}
    follows(
        eval(f"lambda x: {source}", namespace), lambda turn: namespace.update(c=make(X + turn, 1.0 + turn))
    )


def test_containers_as_arguments_cost_no_trace_for_new_arrays():
    step = il.jit(lambda parameters, pair, x: x * parameters["w"] + pair[0] * pair[1][0])
    step({"w": X + 1}, (X + 2, [X + 3]), X)
    before = traces()
    assert_array_equal(step({"w": X * 2}, (X * 3, [X * 4]), X), X * X * 14)
    assert traces() == before


def test_the_standard_librarys_wrappers_are_followed(monkeypatch):
    variable, state = contextvars.ContextVar("gain", default=1.0), types.SimpleNamespace(gain=1.0)

    @contextlib.contextmanager
    def gain():
        yield state.gain

    @functools.singledispatch
    def shifted(x):
        return x

    shifted.register(np.ndarray, lambda x: x + state.gain)

    def function(x):
        logging.getLogger("test").debug("%s", state)
        with gain() as one:
            return shifted(x * one) * variable.get() + float(os.environ.get("INLOCO_TEST_GAIN", 0))

    steps = [
        lambda: setattr(state, "gain", 3.0),
        lambda: variable.set(5.0),
        lambda: monkeypatch.setenv("INLOCO_TEST_GAIN", "7"),
        lambda: None,
    ]
    follows(function, lambda turn: steps[turn - 1]())


def test_a_cached_helpers_array_is_read_where_it_lies():
    @functools.cache
    def table(size):
        return np.ones(size, np.float32)

    assert follows(lambda x: x * table(x.shape[0]), lambda turn: table(3).fill(turn + 1)) == 0


def test_tables_made_on_first_use_settle():
    tables = {}

    def function(x):
        if x.shape not in tables:
            tables[x.shape] = np.arange(len(x))
        return x + tables[x.shape]

    jitted = il.jit(function)
    for _ in range(4):
        before = traces()
        for size in (2, 3, 5):
            assert_array_equal(jitted(np.ones(size)), np.arange(size) + 1)
    assert traces() == before
    assert list(tables) == [(2,), (3,), (5,)]


def test_a_captured_array_can_be_written():
    state = types.SimpleNamespace(total=np.zeros(3, np.float32), last=np.zeros((2, 3), np.float32))
    total = state.total

    @il.jit
    def add(x):
        state.total += x
        np.multiply(x, 2, out=state.last[0])
        state.last[1] = state.total

    for _ in range(3):
        add(X)
    assert state.total is total
    assert_array_equal(state.last, [X * 2, X * 3])


def test_state_that_the_function_reads_and_changes_advances_once_a_call():
    state = types.SimpleNamespace(step=0, log=[])

    @il.jit
    def function(x):
        state.step += 1
        state.log.append(0)
        return x * state.step + TABLE * len(state.log)

    assert [function(X)[0] for _ in range(4)] == [2, 4, 6, 8]


def settles_like_plain_python(make):
    """`make` gives a function and what shows its state. Each call must leave that as the plain one does."""
    (plain, theirs), (function, ours) = make(), make()
    jitted = il.jit(function)
    for turn in range(24):
        before = traces()
        x = np.arange(1, 4 + turn % 2, dtype=np.float32)
        assert_allclose(jitted(x), plain(x), rtol=1e-6)
        assert repr(ours) == repr(theirs)
    assert traces() == before


def test_counters_advance_in_each_call_without_a_trace():
    def make():
        state, count = types.SimpleNamespace(rows=0, counts={}, shape=None), 0

        def function(x):
            nonlocal count
            count += 1
            state.rows += x.shape[0]
            state.shape = x.shape
            state.counts["f"] = state.counts.get("f", 0) + 1
            return x * count

        return function, state

    settles_like_plain_python(make)


@dataclasses.dataclass
class Adam:
    weights: np.ndarray
    mean: np.ndarray
    rate: float = 0.1
    steps: int = 0

    def __call__(self, gradient):
        self.steps += 1
        if self.steps % 4 == 0:
            self.rate *= 0.5
        self.mean *= 0.5
        self.mean += gradient.sum()
        self.weights -= self.rate * math.sqrt(self.steps) * self.mean / (1 - 0.5**self.steps)
        return self.weights * 1


def test_an_optimiser_with_a_schedule_settles():
    settles_like_plain_python(lambda: [Adam(np.zeros(3), np.zeros(3))] * 2)


def test_swapped_buffers_stay_swapped():
    def make():
        state = types.SimpleNamespace(front=np.zeros(3), back=np.ones(3))

        def function(x):
            state.back[...] = state.front + x.sum()
            state.front, state.back = state.back, state.front
            return state.front.copy()

        return function, state

    settles_like_plain_python(make)


def test_a_write_is_seen_under_any_name():
    def make():
        kind, module = type("Counted", (), {"count": 0}), types.ModuleType("counted")
        exec("total = 0\ndef read(): return total", vars(module))
        instance = kind()

        def function(x):
            kind.count += 1
            module.total += 2
            return x * instance.count + module.read()

        return function, None

    settles_like_plain_python(make)


def test_a_list_that_is_written_and_then_used():
    @il.jit
    def function(x, gains):
        gains[0] = 5.0
        return x * gains

    for last in (3.0, 4.0, 4.0):
        gains = [1.0, 2.0, last]
        assert function(X, gains).tolist() == [5, 4, 3 * last]
        assert gains[0] == 5


@pytest.mark.parametrize(
    "source",
    [
        "result = x * heapq.heappop(state.heap)",
        "heapq.heappush(made := [], (1, scaled, TABLE)); result = x * len(made)",
        "state.sums['w'] += 1; result = x * state.sums['w']",
        "result = x * state.line[0]; state.line.append(9)",
        "state.seen.update('a'); result = x * state.seen['a']",
        "state.spare = 2; result = x * state.spare; del state.spare",
        "state.heap.append(7); result = x * len(state.heap)",
        "state.heap.append(7); result = x * state.heap.pop()",
        "result = x * state.cache.setdefault('w', TABLE * 2)",
        "state.cache = state.cache or types.SimpleNamespace(w=TABLE * 2); result = x * state.cache.w",
    ],
)
def test_tracing_again_changes_state_only_once(source):
    def make():
        state = types.SimpleNamespace(heap=[1, 2, 3], sums=collections.defaultdict(X.copy), cache={})
        state.line, state.seen = collections.deque([1, 2, 3], 3), collections.Counter("abb")
        namespace = {**globals(), "heapq": heapq, "state": state}
        exec(f"def function(x): {source}; return result * TABLE", namespace)
        return namespace["function"], state

    (plain, theirs), (function, ours) = make(), make()
    jitted = il.jit(function)
    for _ in range(3):
        assert_array_equal(jitted(X), plain(X))
        assert repr(ours) == repr(theirs)


def test_a_log_grows_only_while_tracing_and_keeps_what_other_threads_add():
    log = []
    other = threading.Thread(target=log.append, args=["other"])

    @il.jit
    def function(x):
        log.append("own")
        if other.ident is None:
            other.start()
            other.join()
        return x * TABLE

    function(X)
    assert sorted(log) == ["other", "own"]


def test_parameters_are_updated_by_assignment_but_not_by_a_program():
    parameters = {"w": X, "b": TABLE}

    def step(x):
        for name in parameters:
            parameters[name] = parameters[name] - x

    il.jit(step).compile(X)(X)
    assert parameters["w"] is X
    jitted = il.jit(step)
    jitted(X), jitted(X)
    assert_array_equal(parameters["w"], -X)
    assert_array_equal(parameters["b"], TABLE - X - X)


class Doubling(dict):
    def __getitem__(self, key):
        return super().__getitem__(key) * 2

    def __getattr__(self, name):
        return self[name]


class Dotted(dict):
    __getattr__, __setattr__ = dict.get, dict.__setitem__


class Negating:
    def __init__(self, gain):
        self.gain = gain

    def __getattribute__(self, name):
        return -object.__getattribute__(self, name) if name == "gain" else object.__getattribute__(self, name)


class Validated:
    def __set__(self, owner, value):
        vars(owner)["gain"] = float(value)


class Vector:
    gain = Validated()

    def __init__(self, values):
        self.values, self.gain = values, 2

    def __add__(self, other):
        return Vector(self.values + other.values * other.gain)

    def __float__(self):
        return float(self.values[0])


def parser(gain):
    made = configparser.ConfigParser()
    made["model"] = {"gain": str(gain)}
    return made


def matched(x, settings):
    match settings:
        case Settings(gain=gain):
            return x * gain


def updated(overrides):
    options = {"gain": 0}
    options.update(overrides)
    return options["gain"]


@pytest.mark.parametrize(
    ("make", "source"),
    [
        (lambda k: Doubling(gain=k), "x * c['gain'] + c.gain"),
        (lambda k: Dotted(gain=k), "x * c.gain"),
        (Negating, "x * c.gain"),
        (lambda k: X * k, "sum([Vector(c), Vector(x)], Vector(0)).values"),
        (lambda k: X * k, "x * math.fsum([Vector(c)])"),
        (parser, "x * c.getfloat('model', 'gain')"),
        (lambda k: Settings(k, None), "matched(x, c)"),
        (lambda k: collections.ChainMap({"gain": k}), "x * updated(c)"),
        (lambda k: k, "np.errstate(divide='ignore')(lambda: x / c)()"),
        (lambda k: [0] * k + [k], "x * c[-1]"),
        (lambda k: k, "sum(itertools.islice([x] * 9, c)) + sum(itertools.repeat(x, c)) + len({c: 1})"),
        (lambda k: X % (k + 1), "x * len({w: i for i, w in enumerate(c)})"),
        (lambda k: X * k, "x * c.view(np.int32)"),
        (lambda k: X * k, "x * np.fromiter((w for w in c), np.float32)"),
        (lambda k: X**k, "x * len(str(c))"),
        (lambda k: X * k, "x * scipy.integrate.quad(lambda v: v * c[0], 0, 1)[0]"),
        (lambda k: np.diag(X * k) + 0.5, "x * scipy.linalg.eigh(c)[0]"),
    ],
)
def test_unusual_objects_and_uses(make, source):
    namespace = {**globals(), "itertools": itertools, "scipy": scipy, "c": make(1)}
    follows(eval(f"lambda x: {source}", namespace), lambda turn: namespace.update(c=make(turn + 1)))


def test_a_decorator_a_weak_reference_and_an_event():
    layer, event = Dense(1), threading.Event()
    reference = weakref.ref(layer)

    @np.errstate(divide="ignore")
    def function(x):
        return x * reference().weights + event.is_set()

    follows(function, lambda turn: layer.weights.fill(turn + 1) if turn % 2 else event.set())


@pytest.mark.parametrize("source", ["sum(table)", "sum(table[i] for i in range(len(table)))"])
def test_a_long_python_loop_over_a_captured_array_is_not_unrolled(source):
    table = np.ones(3000, np.float32)
    before = il.stats()["kernels_compiled"] + il.stats()["kernels_from_disk"]
    follows(eval(f"lambda x: x * {source}", {"table": table}), lambda turn: table.fill(turn + 1))
    assert il.stats()["kernels_compiled"] + il.stats()["kernels_from_disk"] - before <= 4


def test_a_condition_on_one_number_leaves_the_others_free():
    state = types.SimpleNamespace(decay=0.5, gain=1.0)

    def change(turn):
        state.decay, state.gain = turn / 8, turn + 1.0

    assert (
        follows(
            lambda x: x * state.gain - (x * state.decay if state.decay and state.decay > 0 else 0), change
        )
        == 0
    )


def test_a_program_keeps_what_other_sizes_would_read():
    model = types.SimpleNamespace(layers=[Dense(2), Dense(3)], finish=np.sqrt)

    def forward(x):
        return model.finish(sum(layer(x) for layer in model.layers))

    expected, function = forward(X), il.jit(lambda x: forward(x) if x.shape[0] < 4 else x)
    program = function.compile(il.TensorDesc(("n",), "float32"))
    model.layers[0].weights += 1
    model.layers[1].mode, model.finish = Mode.DOWN, np.square
    model.layers.append(Dense(4))
    for each in (pickle.loads(cloudpickle.dumps(program)), program):
        assert_array_equal(each(X), expected)


def test_a_program_knows_that_its_example_was_a_scalar():
    program = il.jit(lambda x, s: x * s if np.isscalar(s) else x).compile(X, np.float32(2))
    assert_array_equal(program(X, np.float32(3)), X * 3)


def test_state_takes_a_traced_value_in_each_call_but_not_from_a_program():
    state = types.SimpleNamespace(hidden=X)

    def step(x):
        state.hidden = state.hidden * 2 + x

    with pytest.raises(il.ArgumentError, match=r"state\.hidden .* Variable"):
        il.jit(step).compile(X)
    assert state.hidden is X
    jitted = il.jit(step)
    jitted(X), jitted(X)
    assert_array_equal(state.hidden, X * 7)


def test_the_functions_own_handlers_do_not_hide_a_look_at_a_captured_array():
    weights = X.copy()

    def function(x):
        try:
            return x * float(weights[0])
        except Exception:
            return x

    follows(function, lambda turn: weights.fill(turn + 1))


def test_identity_is_that_of_the_real_objects():
    function = il.jit(lambda x, y: x * 2 if x is y or x is TABLE else x)
    assert [function(*pair)[0] for pair in ((X, X), (X, X.copy()), (TABLE, X), (X, X))] == [2, 1, 2, 2]


RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: RNG.normal(size=3),
        lambda: np.random.rand(3),
        lambda: np.random.default_rng().random(),
        lambda: np.random.Generator(np.random.PCG64()).random(),
        lambda: random.gauss(0, 1),
        lambda: uniform(0, 1),
        lambda: random.Random().random(),
        lambda: os.urandom(1)[0],
    ],
)
def test_a_draw_is_refused(draw):
    jitted = il.jit(lambda x: x + draw())
    for call in (jitted, jitted.compile):
        with pytest.raises(il.ArgumentError, match="pass the noise as an argument"):
            call(X)


def test_a_generator_that_the_function_seeds_gives_constants():
    def function(x):
        return x + np.random.default_rng(1).random(3) + random.Random(1).random()

    assert_array_equal(il.jit(function)(X), function(X))


def test_an_iterator_from_outside_is_refused_unused():
    counter = iter(range(5))
    with pytest.raises(il.ArgumentError, match="counter is an iterator"):
        il.jit(lambda x: x * next(counter))(X)
    assert next(counter) == 0


def test_a_program_keeps_what_it_captured_in_later_traces_and_in_pickles():
    state = types.SimpleNamespace(gain=2.0, table=X.copy(), terms=[X.copy()])

    def function(x):
        return x.sum() * state.gain + state.table * 2 + sum(state.terms) + (x.shape[0] > 4)

    program, expected = il.jit(function).compile(il.TensorDesc(("n",), "float32")), function(X)
    state.gain = 7.0
    state.table += 1
    state.terms[0] += 1
    state.terms.append(X)
    for each in (program, il.jit(lambda x: program(x)), pickle.loads(cloudpickle.dumps(program))):
        assert_array_equal(each(X), expected)


def test_a_program_cannot_write_what_it_captured():
    total = np.zeros(3, np.float32)

    def add(x):
        total[...] = x

    with pytest.raises(il.AliasingError, match="constant"):
        il.jit(add).compile(X)


def test_a_variable_or_a_program_can_be_replaced():
    state = types.SimpleNamespace(total=il.Variable(X), program=il.jit(lambda x: x + 1).compile(X))

    def change(turn):
        state.total, state.program = il.Variable(X + turn), il.jit(lambda x: x * turn).compile(X)

    follows(lambda x: state.program(x) * state.total, change)


def test_python_numbers_that_overflow_are_named():
    large = 1e200
    checked = il.jit(lambda x, s: x / (s * s), check_numerics=True)
    assert checked(X, math.inf).tolist() == [0, 0, 0]
    assert checked(X, 1.0).tolist() == [1, 2, 3]
    for call in (
        lambda: checked(X, large),
        lambda: il.jit(lambda x: x * (large * large), check_numerics=True)(X),
    ):
        with pytest.raises(il.NumericsError, match=r"multiply at test_capture\.py:\d+ made \+Inf") as caught:
            call()
        assert caught.value.operands == (large, large)


def test_a_checked_run_takes_a_captured_array_as_a_constant():
    mask = np.float32([0, 0, -np.inf])
    attend = il.jit(lambda x: il.softmax(x + mask), check_numerics=True)
    assert attend(X)[2] == 0
    mask[0] = np.nan
    with pytest.raises(il.NumericsError, match="constant 'mask' holds NaN"):
        attend(X)


def test_a_string_made_of_an_object_is_current():
    state = types.SimpleNamespace(settings=Settings(1, None))
    follows(lambda x: x * len(f"{state.settings}"), lambda turn: setattr(state.settings, "gain", 10**turn))


def test_a_trace_keeps_no_argument_alive():
    function, model, x = il.jit(Stack.forward), Stack(Dense(2)), X.copy()
    references = [weakref.ref(each) for each in (x, model.layers[0], model.weights)]
    gc.disable()
    try:
        function(model, x)
        del model, x
        assert [each() for each in references] == [None] * 3
    finally:
        gc.enable()


def test_copies_of_an_array_that_keeps_changing_do_not_pile_up():
    table = np.zeros(16 << 20, np.uint8)
    function = il.jit(lambda x: x * table.item(0))
    tracemalloc.start()
    try:
        for turn in range(12):
            table[0] = turn
            assert function(X)[0] == turn
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 6 * table.nbytes
    finally:
        tracemalloc.stop()


class Column:
    """Like a table of pandas, it is known by what it holds, which only a pickle reaches."""

    __slots__ = ("values",)
    __array_ufunc__, helper = None, types.FunctionType.__code__

    def __init__(self):
        self.values = X.copy()


def test_an_object_of_another_library_is_current():
    column = Column()
    follows(lambda x: x * column.values, lambda turn: column.values.fill(turn))


def test_a_reset_is_repeated():
    state = types.SimpleNamespace(pending=0)

    @il.jit
    def function(x):
        result, state.pending = x + state.pending, 0
        return result

    for added in (5, 0, 7, 0):
        state.pending += added
        assert_array_equal(function(X), X + added)


def test_a_clock_of_numpy_scalars_settles():
    def make():
        state = types.SimpleNamespace(time=0.0, step=np.float64(0.25), place=np.int64(0))

        def function(x):
            state.time += state.step
            state.step *= np.sqrt(0.25)
            state.place = (state.place + 1) % 3
            return x * state.time + (x[state.place] if state.step else 0)

        return function, state

    settles_like_plain_python(make)


def test_one_object_under_two_names_gets_both_writes():
    @il.jit
    def function(x, first, second):
        first.count += 1
        second.count += 1

    function(X, types.SimpleNamespace(count=0), types.SimpleNamespace(count=0))
    function(X, one := types.SimpleNamespace(count=0), one)
    assert one.count == 2


@pytest.mark.parametrize("values", [(2, 0, 4, 0), (2, 3, 0, 5)])
@pytest.mark.parametrize("is_argument", [False, True])
def test_an_error_that_the_function_handles_is_a_condition(values, is_argument):
    state = types.SimpleNamespace()

    def function(x, given):
        try:
            return x * (1 / (given if is_argument else state.count))
        except ZeroDivisionError:
            return x * 0

    jitted = il.jit(function)
    for state.count in values:
        assert_allclose(jitted(X, state.count), function(X, state.count))


def test_another_thread_sees_no_stand_in_and_spoils_no_trace():
    state, seen = types.SimpleNamespace(count=0, sign=1.0), []

    def meddle():
        seen.append(type(state.count))
        state.sign = None

    def wait_for(action):
        thread = threading.Thread(target=action)
        thread.start()
        thread.join()

    def function(x):
        state.count += 1
        if x.dtype == np.float64:
            handler.emit(None)
        return x if state.sign else -x

    # What logging does is not watched.
    handler = logging.StreamHandler(types.SimpleNamespace(write=lambda _: None))
    handler.format = lambda _: wait_for(meddle) or ""
    jitted = il.jit(function)
    for _ in range(2):
        jitted(X)
    jitted(X.astype(np.float64))
    handler.format, state.sign = lambda _: "", 1.0
    assert_array_equal(jitted(X.astype(np.float64)), X)
    assert set(seen) == {int}


def test_an_array_made_like_a_captured_one_can_be_looked_at():
    def function(x):
        kernel = np.zeros_like(TABLE)
        kernel[0] = 1
        return x * np.abs(np.fft.fft(kernel))

    assert_allclose(il.jit(function)(X), function(X))


def test_a_program_tells_apart_classes_of_one_name():
    def layer(gain):
        class Layer:
            def __call__(self, x):
                return x * gain

        return Layer()

    first, second = layer(2), layer(10)
    assert_array_equal(il.jit(lambda x: first(x) + second(x)).compile(X)(X), X * 12)


def test_a_program_sees_its_own_writes_and_leaves_none():
    state = types.SimpleNamespace(memo={2: X}, terms=[X], table=(table := X.copy()), count=0)

    def function(x):
        state.count += 1
        state.table = np.asarray(state.table)
        if 3 not in state.memo:
            state.memo[3] = np.arange(3, dtype=np.float32)
        state.terms.append(state.terms[0] * 2)
        return x + state.memo[3] + state.terms[-1]

    program = il.jit(function).compile(X)
    for each in (program, il.jit(lambda x: program(x)), pickle.loads(cloudpickle.dumps(program))):
        assert each(X).tolist() == [3, 7, 11]
    assert (state.table is table, state.count, len(state.memo), len(state.terms)) == (True, 0, 1, 1)


@pytest.mark.parametrize("kind", [float, np.array, lambda value: [value]], ids=["number", "array", "list"])
def test_a_program_that_reads_its_own_log_sees_it_as_it_was(kind):
    log = [kind(1.0)]

    def scaled(x):
        log.append(3.0)
        total = sum(np.sum(each) for each in log)
        return x * total if len(x) > 2 else total * x if len(x) > 1 else x * total + 0

    program = il.jit(scaled).compile(il.TensorDesc(("n",), "float32"))
    assert [program(np.ones(count, np.float32))[0] for count in (3, 2)] == [4, 4]
    log[0] = kind(7.0)
    with pytest.raises(il.ArgumentError, match="log has changed since the program was compiled"):
        program(np.ones(1, np.float32))


def test_a_programs_pickle_has_its_weights_once_and_a_buffers_old_values():
    weights, buffer = np.ones(1 << 16, np.float32), il.TensorBuffer.create_fixed_size((1,), "float32")
    data = cloudpickle.dumps(program := il.jit(lambda x: x * weights + buffer).compile(weights))
    assert len(data) < 1.5 * weights.nbytes
    buffer.load_array(np.float32([7]))
    assert pickle.loads(cloudpickle.dumps(program))(weights)[0] == 1
