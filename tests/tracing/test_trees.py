"""Containers of arrays as arguments and results, judged against the plain function."""

import copy
import pickle
from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

import inloco as il
from inloco._tracing import trees
from tests.helpers.random_fresh import assert_same_tree


class Pair(NamedTuple):
    first: object
    second: object


@dataclass(frozen=True, slots=True)
class Body:
    place: object
    name: str = "body"


@dataclass
class State:
    u: object
    steps: int = 0
    twice: object = field(init=False)

    def __post_init__(self):
        self.u = self.u + 1
        self.twice, self.extra = self.u * 2, None


def traces_for(function, *calls):
    """Also compares what becomes of the arguments, and which objects are one."""
    jitted, before = il.jit(function), il.stats()["traces"]
    for arguments in calls:
        own, plain = copy.deepcopy(arguments), copy.deepcopy(arguments)
        for _ in range(2):
            assert_same_tree((jitted(*own), own), (function(*plain), plain))
    return il.stats()["traces"] - before


def test_nested_results_are_those_of_the_plain_function():
    def nest(tree, x, gain):
        y = tree["pair"].first * gain + tree["bodies"][0].place
        return {
            "z": [y, (y, None, "text"), Pair(y.sum(), len(x))],
            "a": OrderedDict(b=replace(tree["bodies"][0], place=x + 1), a=State(x)),
            3: defaultdict(list, {(1, 2): gain * 2, "shape": y.shape, "fixed": np.arange(2)}),
            "same": (x, tree, tree["pair"].second, tree["pair"]._replace(first=True)),
        }

    calls = [
        ({"pair": Pair(np.arange(n) * 1.0, np.ones(2)), "bodies": [Body(np.ones(n))]}, np.ones(n + 1), n / 2)
        for n in (3, 5, 8)
    ]
    assert traces_for(nest, *calls) == 1


def test_a_passed_container_is_changed_as_by_the_plain_function():
    def advance(fields, state, history, table):
        fields["u"] = fields["u"] * 2
        fields["new"], fields["count"] = {"v": fields["u"] + 1}, 3
        fields["w"][1:] = 0
        state.u, state.twice = state.twice + 1, state.u
        state.steps += 1
        history.append(fields["u"].sum())
        history.append("done")
        table.update(a=table.pop("a") + 1)
        return fields

    calls = [
        ({"u": np.ones(n), "w": np.ones(n)}, State(np.ones(n)), [], {"a": np.ones(n), "b": None})
        for n in (3, 5, 7, 9)
    ]
    assert traces_for(advance, *calls) <= 4


def test_a_container_in_several_places_is_one():
    def share(state, x):
        state["a"] = state["b"] = inner = [x + 1]
        state["total"] = x.sum().item()
        return {"all": (outer := {"inner": inner}), "again": outer, "parts": np.split(x * 2, 2)}

    assert traces_for(share, ({}, np.ones(2))) == 1


def test_another_kind_of_object_is_stored_in_each_call():
    def mark(state, x):
        state["seen"] = {1, 2}
        return x + 1

    traces_for(mark, ({}, np.ones(2)), ({}, np.ones(2)))


def test_a_number_that_changes_beside_the_arrays_is_not_traced_for_ever():
    def advance(state, pair):
        place, time = pair
        for _ in il.range(2):
            array, number = state.values()
            array += number
        scaled = {key: value * 2 for key, value in state.items()}
        return {**state, "u": scaled["u"] + scaled["t"]}, pair._replace(first=place * time)

    calls = [({"u": np.ones(2), "t": n / 4}, Pair(np.ones(2), n)) for n in range(6)]
    assert traces_for(advance, *calls) == 2


def test_a_failed_call_leaves_a_passed_container_as_it_was():
    @il.jit(check_numerics=True)
    def advance(state):
        state["u"], state["v"] = np.log(state["u"]), state["u"] + 1

    state = {"u": (start := -np.ones(2))}
    with pytest.raises(il.NumericsError, match=r"log at test_trees\.py"):
        advance(state)
    assert list(state) == ["u"] and state["u"] is start


def split(x):
    return Pair(x + 1, x * 2) if len(x) > 2 else [x - 1, x - 2]


def test_a_sequence_of_arrays_takes_out_and_compiles():
    x, jitted, out = np.arange(3.0), pickle.loads(pickle.dumps(il.jit(split))), (np.empty(3), np.empty(3))
    assert_same_tree((jitted(x), jitted(x[:2])), (split(x), split(x[:2])))
    assert jitted(x, out=out) is out
    assert_same_tree(out, tuple(split(x)))
    assert_same_tree(jitted.compile(x)(x), tuple(split(x)))
    outer = il.jit(lambda x: {"inner": jitted(x).second})
    assert_same_tree(outer(x), {"inner": x * 2})


def test_what_cannot_be_delivered_is_refused():
    x, named = np.ones(3), il.jit(lambda x: {"y": x + 1})
    for _ in range(2):
        with pytest.raises(il.ArgumentError, match="out= needs a function"):
            named(x, out=x)
        named(x)
    with pytest.raises(il.UnsupportedError, match="must return an array, a tuple"):
        named.compile(x)
    with pytest.raises(il.ArgumentError, match="x is a dict"):
        named.compile({"x": il.TensorDesc((3,), "float32")})
    with pytest.raises(il.DTypeError, match="SimpleNamespace that the function has made"):
        il.jit(lambda x: [SimpleNamespace(y=x)])(x)
    with pytest.raises(il.AliasingError, match="store its copy"):
        il.jit(lambda state, x: state.update(head=x[:2]))({}, x)
    with pytest.raises(il.AliasingError, match="store its copy"):
        il.jit(lambda state, x: state.update(head=(y := x + 1)[:2], whole=y))({}, x)
    with pytest.raises(il.AliasingError, match="store its copy"):
        il.jit(lambda state: state.update(head=(y := np.zeros(3))[:2], whole=y))({})
    with pytest.raises(il.DTypeError, match="SimpleNamespace that the function has made"):
        il.jit(lambda state, x: state.update(new=SimpleNamespace(y=x + 1)))({}, x)
    with pytest.raises(il.ArgumentError, match="text is made of it"):
        il.jit(lambda x: {"title": f"shape {x.shape}"})(x)
    assert x.tolist() == [1, 1, 1]


def test_structures_compare_and_have_limits():
    leaves, structure = trees.flatten({"a": [1, Body(2)], "b": Pair(3, ())})
    assert leaves == [1, 2, "body", 3]
    assert {structure} == {trees.flatten(structure.rebuild("wxyz"))[1]}
    assert structure != trees.flatten({"b": Pair(3, ()), "a": [1, Body(2)]})[1]
    deep = cycle = []
    for _ in range(trees.DEPTH_LIMIT):
        deep = [deep]
    with pytest.raises(il.ArgumentError, match="nested more than 64"):
        trees.flatten(deep)
    cycle.append(cycle)
    with pytest.raises(il.ArgumentError, match="contains itself"):
        trees.flatten(cycle)
