"""Wrapping terms in the tests that `faults` has placed.

This comes after fusion, and schedules look only at the plain terms, so a checked kernel has the loops
of the unchecked one, and gives the same bits.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from inloco._artifact.checks import REPORT_DETAILS, NumericsCheck
from inloco._base import dtypes
from inloco._base.dtypes import BOOL, INT64, UINT8
from inloco._base.symbolic import Shape, Symbol, dot, packed_strides, product, step
from inloco._compiler.faults import Test, is_checked, operator_name, place_tests
from inloco._compiler.groups import Access
from inloco._compiler.opaque import RULES
from inloco._compiler.opaque.rule import over_box
from inloco._graph import nodes
from inloco._graph.in_place_loop import InPlaceLoop
from inloco._graph.nodes import Graph, Node, is_map
from inloco._graph.origin import INF, NAN
from inloco._schedule.stage import Term, literal, term, walk

# These give a NaN or Inf whenever an operand is one, so the test of the result can stand in for those
# of the operands, which then run only after a hit. A quotient does so for its numerator alone.
_SPREADING = frozenset(
    ("add", "subtract", "multiply", "divide", "sqrt", "log", "log2", "log10", "log1p", "sinh", "cosh")
)
# Each test that stands in repeats the rare paths of those it covers.
_COVER_LIMIT = 6


class Checker:
    def __init__(self, graph: Graph) -> None:
        self._tests, self._tolerated = place_tests(graph)
        # The first version of what each update writes to.
        self._bases: dict[Node, Node] = {}
        for node in graph.nodes:
            if isinstance(node, nodes.Version):
                caches = (each.cache for each in node.operands[:2] if isinstance(each, nodes.Carried))
                self._bases[node] = next(caches, self._bases.get(node.base, node.base))
        self._stand_ins: dict[Node, Node] = {}
        self._is_checked = is_checked(graph)
        self._sites: dict[object, NumericsCheck] = {}
        # The terms from outside its operator that each computed element is made of.
        self._given: dict[tuple[Node, Access], list[Term]] = {}

    def source(self, node: Node, access: Access, value: Term) -> Term:
        """An element of an input or constant."""
        for test in self._tests.get(node, ()):
            value = self._wrap(node, access, value, test)
        return value

    def updated(self, node: nodes.Version, access: Access, value: Term) -> Term:
        """An element of an input that has been written in place, and may still be the caller's.

        The test ranks just after the update, so that whoever made a value that was written wins.
        """
        base = self._bases[node]
        tests = self._tests.get(base, ()) if isinstance(base, nodes.Input) else ()
        for test in tests:
            if kinds := test.kinds & ~self._tolerated[node]:
                late = self._stand_ins.setdefault(node, replace(base, number=node.number))
                value = self._wrap(late, access, value, replace(test, kinds=kinds))
        return value

    def computed(
        self,
        node: Node,
        access: Access,
        value: Term,
        operands: Sequence[Term],
        needs: Sequence[Access],
        bound: Sequence[Symbol],
    ) -> Term:
        """An element that is computed from `operands`, which answer the accesses `needs`."""
        if isinstance(node, nodes.Verify):
            return term("effect", node.dtype, [self._wrap(node, access, value, Test(NAN | INF, node.shape))])
        if isinstance(node, nodes.Carried):
            return value.plain
        if not self._is_checked or isinstance(node, InPlaceLoop):
            return value
        excuse, maker = None, node
        if is_map(node, "masked"):
            excuse, maker = (
                term("map", UINT8, [operands[0].plain, _byte(0), _byte(NAN)], "where"),
                node.operands[1],
            )
            value = _sparing(value, excuse)
            operands = [value]
        given = self._given[node, access] = []
        first = len(node.operands) - len(operands)
        for operand, need, read in zip(node.operands[first:], needs[first:], operands, strict=True):
            given += self._given.get((operand, need), [read]) if operand.origin is node.origin else [read]
        if isinstance(node, nodes.Gather):
            # The element that was picked: a read of the table means nothing outside its lookup.
            given[:] = [value]
        is_whole_operator = isinstance(maker, nodes.Map) and maker.operation == operator_name(node)
        if not is_whole_operator:
            given[:] = dict.fromkeys(given)
        tests = self._tests.get(node, [])
        judged = operands[RULES[type(node)].judged] if isinstance(node, nodes.Opaque) else operands
        # A product's inner loop runs without tests. A bad operand spoils the sum, and is sought then.
        hides_tests = (
            isinstance(node, nodes.Opaque)
            and not RULES[type(node)].tests_operands
            and any(each.plain is not each for each in judged)
        )
        if hides_tests:
            value = self._wrap(
                node, access, value, Test(0, node.shape), _worst(node, access, judged, operands, bound)
            )
        covered: list[Term] = []
        if (
            value.kind == "map"
            and excuse is None
            and value.detail in _SPREADING
            and [test.kinds for test in tests] == [NAN | INF]
        ):
            bare = {
                each: each.operands[0]
                for each in (operands[:1] if value.detail == "divide" else operands)
                if each.kind == "check" and each.free == value.free
            }
            covered = list(dict.fromkeys(check for each in bare for check in _with_covered(each)))
            if len(covered) > _COVER_LIMIT:
                bare, covered = {}, []
            value = term("map", value.dtype, [bare.get(each, each) for each in operands], value.detail)
            given = [bare.get(each, each) for each in given]
        for test in tests:
            worst = None
            if test.compares_with:
                worst = _worst(
                    node, access, given if test.compares_with == "operator" else judged, operands, bound
                )
            worst = _worse(worst, excuse) if excuse else worst
            # The numbers inside a composite operator are its own, and would only confuse.
            shown = [each for each in given if is_whole_operator or each.plain.kind != "literal"]
            value = self._wrap(
                node,
                access,
                value,
                test,
                worst,
                shown[: REPORT_DETAILS - 1] if test.shows_operands else [],
                covered,
            )
        return value

    def _wrap(
        self,
        node: Node,
        access: Access,
        value: Term,
        test: Test,
        worst: Term | None = None,
        shown: Sequence[Term] = (),
        covered: Sequence[Term] = (),
    ) -> Term:
        types = tuple(each.dtype for each in shown)
        position = dot(access.index, packed_strides(node.shape))
        if test.index:
            index = nodes.at(test.index, access.index)
            position, worst = dot(index, packed_strides(test.shape)), _excusing(worst, index, test.shape)
        node = test.site or node
        site = self._sites.setdefault(
            (node, replace(test, index=()), types),
            NumericsCheck(
                node.number, node.origin, _role(node), test.kinds, test.shape, types, *_message(node)
            ),
        )
        return term("check", value.dtype, [value, worst or _byte(0), *shown, *covered], site, [position])


def _with_covered(check: Term) -> list[Term]:
    """The checks that `check` stands in for, then itself alone: a flat list, so none is emitted twice."""
    own = 2 + len(check.detail.operand_types)
    return [
        *check.operands[own:],
        term("check", check.dtype, check.operands[:own], check.detail, check.integers),
    ]


def _role(node: Node) -> str:
    if isinstance(node, nodes.Input):
        return "constant" if node.origin and node.origin.operator == "constant" else "input"
    return {nodes.Constant: "constant", nodes.Verify: "message"}.get(type(node), "operator")


def _message(node: Node) -> tuple[str, bool]:
    return (node.message, node.is_signed) if isinstance(node, nodes.Verify) else ("", False)


def _byte(value: int) -> Term:
    return literal(np.array(value, UINT8))


def _excusing(worst: Term | None, index: nodes.Index, shape: Shape) -> Term:
    """`worst`, but NAN where the index is out of range, so that nothing is blamed there."""
    is_inside = product(step(at) * step(size - 1 - at) for at, size in zip(index, shape, strict=True))
    return _worse(
        worst, term("map", UINT8, [term("integer", INT64, integers=[(1 - is_inside) * NAN])], "cast")
    )


def _worse(worst: Term | None, excuse: Term) -> Term:
    return term("map", UINT8, [worst or _byte(0), excuse], "maximum")


def _sparing(value: Term, excuse: Term) -> Term:
    """With the excuse for the tests of all that is computed element by element for this value."""

    def is_open(each: Term) -> bool:
        is_spared = each.kind == "check" and excuse in each.operands[1].operands
        is_own = each.kind in ("map", "check", "choose") and excuse.free <= each.free
        return is_own and each.plain is not each and not is_spared

    new: dict[Term, Term] = {}
    for old in filter(is_open, walk([value], is_open)):
        operands = [new.get(each, each) for each in old.operands]
        if old.kind == "check":
            operands[1] = _worse(operands[1], excuse)
        new[old] = term(old.kind, old.dtype, operands, old.detail, old.integers, old.bound)
    return new.get(value, value)


def _worst(
    node: Node, access: Access, values: Sequence[Term], operands: Sequence[Term], over: Sequence[Symbol]
) -> Term:
    """NAN if any of the values is NaN, for any setting of `over`; else INF if any is infinite; else 0."""
    kinds = []
    for value in values:
        if dtypes.is_narrow(value.dtype):
            value = term("map", dtypes.widened(value.dtype), [value], "cast")
        if dtypes.is_float(value.dtype):
            size = term("map", value.dtype, [value], "absolute")
            is_infinite = term("map", BOOL, [size, literal(np.array(math.inf, value.dtype))], "equal")
            otherwise = term("map", UINT8, [is_infinite, _byte(INF), _byte(0)], "where")
            kinds.append(
                term(
                    "map",
                    UINT8,
                    [term("map", BOOL, [value, value], "not_equal"), _byte(NAN), otherwise],
                    "where",
                )
            )
    worst = reduce(lambda left, right: term("map", UINT8, [left, right], "maximum"), kinds, _byte(0))
    if not isinstance(node, nodes.Opaque):
        return over_box(worst, operands, over)
    rule = RULES[type(node)]
    if rule.tied:
        worst, over = rule.tied(node, access, worst, over)
    return rule.greatest(worst, operands, over)
