"""Where a checked run must test for NaN and Inf.

Of all reports in a run, the one earliest in program order wins. So an operator need not be told from
a mere carrier, unless the value may stem from a source that is tolerated: an Inf constant, something
unchecked, or any Inf when only NaN is forbidden. Only then is its result compared with its operands.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from inloco._base import dtypes
from inloco._base.dtypes import Array, DType
from inloco._base.symbolic import Shape, product
from inloco._graph import nodes
from inloco._graph.attention import Attention, Probe
from inloco._graph.convolution import Correlation
from inloco._graph.in_place_loop import InPlaceLoop, LoopResult
from inloco._graph.nodes import Graph, Node
from inloco._graph.origin import INF, NAN, Origin, kinds_in
from inloco._graph.weight import remembered

# These give a NaN or an Inf only if they are given one, and never a larger magnitude.
_PASSING = frozenset(
    ("copy", "where", "gate", "masked", "negative", "absolute", "maximum", "minimum", "arcsinh", "gelu")
)
# These, likewise, add at most 1.
_NEARLY_PASSING = frozenset(("floor", "ceil", "trunc", "rint", "softplus"))
# These give at most 4, even for an Inf.
_SQUASHING = frozenset(("tanh", "sigmoid", "erf", "erfc", "arctan", "arctan2"))
# These need only `exp(x - peak)`. An Inf on the way is meant, and one in the result only passed on.
_EXPONENTIATING = frozenset(("softmax", "logsumexp", "sparse.softmax"))
# These subtract each row's peak first, so their sums cannot overflow.
_SHIFTING = _EXPONENTIATING | {"log_softmax"}
# The relative growth that one rounding may add.
_ROUNDING = 1.01


@dataclass(frozen=True)
class Test:
    """A test of one node for `kinds`. The report's index is into `shape`."""

    kinds: int
    shape: Shape
    # What tells a made value from a passed one: nothing, the node's operands, or its operator's.
    compares_with: str | None = None
    # Whether the operator is element-wise, so that single operands can be shown.
    shows_operands: bool = False
    # The index into `shape` of each element, if they do not keep their order. Those out of range pass.
    index: nodes.Index = ()
    # The node under which it reports, if several share the making of one result.
    site: Node | None = None


@dataclass(frozen=True)
class _Range:
    """A bound on the magnitude, valid unless something earlier is reported, and the tolerated kinds."""

    limit: float
    tolerated: int = 0
    # Whether a NaN or Inf may have been made since the operator began.
    is_risky: bool = False


def is_checked(graph: Graph) -> bool:
    return any(node.origin is not None and node.origin.forbidden for node in graph.nodes)


def _largest(dtype: DType) -> float:
    if not dtypes.is_float(dtype):
        return float(max(map(abs, dtypes.integer_range(dtype))))
    return 3.38e38 if dtypes.is_bfloat16(dtype) else float(dtypes.float_facts(dtype).max)


def _negligible(dtype: DType) -> float:
    """Added to the largest float, anything less than this is rounded away."""
    return _largest(dtype) * 2.0 ** -{2: 13, 4: 26, 8: 55}[dtype.itemsize]


def _moves(node: Node) -> bool:
    """Whether its elements are those of its operands."""
    if isinstance(node, nodes.Map):
        return node.operation == "copy"
    return isinstance(node, nodes.View | nodes.Choose | nodes.Gather | nodes.Update | nodes.Verify)


def _quantises(node: Node) -> bool:
    """Whether it rounds a float of its operator's own making to a narrow integer."""
    if not (isinstance(node, nodes.Map) and node.operation == "cast" and dtypes.is_integer(node.dtype)):
        return False
    return node.dtype.itemsize <= 2 and node.operands[0].origin is node.origin


def place_tests(graph: Graph) -> tuple[dict[Node, list[Test]], dict[Node, int]]:
    """The tests of each node, and the tolerated kinds that it may hold."""
    tests: dict[Node, list[Test]] = defaultdict(list)
    if not is_checked(graph):
        return tests, {}
    results = _results(graph)
    shapes = {node.origin: shape for node, shape in results.items()}
    sweeping = {node.origin for node in graph.nodes if isinstance(node, nodes.Reduce | nodes.Opaque)}
    watched = _watched(graph)
    ranges: dict[Node, _Range] = {}
    first_parts: dict[Origin | None, Node] = {}
    ends: dict[Node, list[int]] = {}
    for node in graph.nodes:
        forbidden = node.origin.forbidden if node.origin else 0
        if isinstance(node, InPlaceLoop):
            ends[node] = checked_body(node, {each: ranges[each].tolerated for each in node.operands})[1]
        if not dtypes.is_float(node.dtype):
            ranges[node] = _Range(_largest(node.dtype))
            if _quantises(node) and (steps := ranges[node.operands[0]]).is_risky:
                # An Inf saturates, as it is meant to. A NaN would vanish.
                kinds = forbidden & NAN & ~steps.tolerated
                tests[node.operands[0]] += [Test(kinds, node.shape)] if kinds else []
            continue
        if isinstance(node, LoopResult):
            ranges[node] = _any_value(node, ends[node.operands[0]][node.which])
            continue
        if not node.operands:
            ranges[node], kinds = _source(node, forbidden)
            if forbidden and _is_own_constant(node, results) and ranges[node].limit == math.inf:
                ranges[node], kinds = _Range(math.inf, (NAN | INF) & ~forbidden, True), 0
            tests[node] += [Test(kinds, node.shape)] if kinds else []
            continue
        operands = [ranges[operand] for operand in node.operands]
        if isinstance(node, Attention):
            # A mask's Inf ends at the softmax.
            is_spoilt = _joined([operands[0], *operands[2:]]) & NAN and node.zeroed != "nan"
            operands = [_Range(1, NAN * bool(is_spoilt)), operands[1]]
            forbidden &= ~operands[0].tolerated
        tolerated = _joined(operands)
        if node in results and operator_name(node) == "softmax" and not tolerated & NAN:
            # A mask's Inf ends here.
            tolerated &= ~forbidden
        limit = _limit(node, [each.limit for each in operands])
        makes = limit is None
        is_risky = makes or any(ranges[each].is_risky for each in node.operands if each.origin is node.origin)
        if node.origin not in sweeping:
            if is_risky and forbidden and node in results:
                # An Inf among the operands excuses no NaN.
                compares_with = "operator" if tolerated & (forbidden | NAN) else None
                tests[node].append(Test(forbidden, results[node], compares_with, True))
        else:
            if is_risky and forbidden & ~tolerated and node in results:
                tests[node].append(Test(forbidden & ~tolerated, results[node]))
            elif makes and node not in watched:
                tests[node] += _hidden_sum_tests(node, forbidden & ~tolerated, shapes.get(node.origin))
            # What such an operator is given cannot be seen at its result, so each of its steps is judged.
            meant = INF * (operator_name(node) in _EXPONENTIATING)
            if node in watched:
                # Two overflows may cancel to a NaN. But a sum makes one only if it is given both infinities.
                meant = INF if isinstance(node, nodes.Reduce) else NAN | INF
            kinds = forbidden & tolerated & ~meant
            if makes and kinds and isinstance(node, Correlation) and node.destination:
                first = first_parts.setdefault(node.origin, node)
                shape = (node.shape[0], *node.final_sizes)
                tests[node].append(Test(kinds, shape, "node", index=node.destination, site=first))
            elif makes and kinds:
                shape = shapes.get(node.origin, node.shape)
                tests[node].append(
                    Test(kinds, shape if product(shape) == product(node.shape) else node.shape, "node")
                )
        if makes:
            tolerated |= (NAN | INF) & ~forbidden
        if limit is None:
            limit = _largest(node.dtype) if node in results and not tolerated & INF else math.inf
        ranges[node] = _Range(limit, tolerated if limit == math.inf else tolerated & ~INF, is_risky)
    _index_into_wholes(graph, tests)
    return tests, {node: each.tolerated for node, each in ranges.items()}


def checked_body(loop: InPlaceLoop, tolerated: Mapping[Node, int]) -> tuple[Graph, list[int]]:
    """The body with origins on its inputs, and the tolerated kinds that each state may come to hold.

    So a step tests what it reads of the caller's arrays, and nothing scans them beforehand.
    """
    kinds = [tolerated[each] for each in loop.operands]

    def rule(node: Node) -> Node:
        if not isinstance(node, nodes.Input):
            return node
        first, forbidden = (
            nodes.first_version(loop.operands[node.position]),
            (NAN | INF) & ~kinds[node.position],
        )
        if type(first) is nodes.Input and first.origin:
            return replace(node, origin=replace(first.origin, forbidden=first.origin.forbidden & forbidden))
        origin = Origin("input", "a loop", forbidden=forbidden, is_tested=True)
        return nodes.Input(node.dtype, node.shape, (), node.position, origin=origin, number=node.number)

    while True:
        body, before = loop.body.rewritten(rule), kinds[: loop.states]
        inside = place_tests(body)[1]
        for state, output in enumerate(body.outputs):
            kinds[state] |= inside.get(output, NAN | INF)
        if kinds[: loop.states] == before:
            return body, before


def _index_into_wholes(graph: Graph, tests: dict[Node, list[Test]]) -> None:
    """Where an operator writes its result in parts, a report on one gives its place in the whole."""
    for update in (each for each in graph.nodes if isinstance(each, nodes.Update) and not each.limits):
        (base, part), index = update.operands, update.index
        if base.origin is not update.origin or part.origin is not update.origin:
            continue
        if isinstance(part, nodes.View) and (inverse := part.inverse) is not None:
            part, index = part.operands[0], nodes.at(index, inverse)
        if part.origin is update.origin and part.operands and part in tests:
            tests[part] = [replace(each, shape=update.shape, index=index) for each in tests[part]]


def operator_name(node: Node) -> str | None:
    return None if node.origin is None else node.origin.alias or node.origin.operator


def _hidden_sum_tests(node: Node, kinds: int, result: Shape | None) -> list[Test]:
    """A norm divides by a sum over each row, so its result is a harmless 0 where that sum overflows."""
    is_row_sum = (
        isinstance(node, nodes.Reduce)
        and node.operation == "add"
        and result is not None
        and len(result) == len(node.shape)
    )
    if is_row_sum and kinds & INF and result != node.shape and operator_name(node) not in _SHIFTING:
        return [Test(INF, node.shape)]
    return []


def _watched(graph: Graph) -> set[Node]:
    """The steps by which an operator that looks for overflow, with `isfinite`, chooses how to go on.

    It neither hides their overflow nor passes it on.
    """
    careful = {id(node.origin) for node in graph.nodes if _is_finite_test(node)}
    watched: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in watched or (node.dtype == dtypes.BOOL and id(node.origin) in careful):
            watched.update(each for each in node.operands if each.origin is node.origin)
    return watched


def _is_finite_test(node: Node) -> bool:
    is_less = isinstance(node, nodes.Map) and node.operation == "less"
    bound = nodes.beneath_views(node.operands[1]) if is_less else None
    return isinstance(bound, nodes.Constant) and product(bound.shape) == 1 and bool(bound.values == math.inf)


def _is_own_constant(node: Node, results: Mapping[Node, Shape]) -> bool:
    is_owned = node.origin is not None and node.origin.owns_constants
    return is_owned and isinstance(node, nodes.Constant) and node not in results


def _joined(ranges: list[_Range]) -> int:
    tolerated = 0
    for each in ranges:
        tolerated |= each.tolerated
    return tolerated


def _scanned(values: Array) -> tuple[int, float]:
    """The kinds that are present, and the greatest magnitude."""
    values = values.astype(dtypes.FLOAT32) if dtypes.is_narrow(values.dtype) else values
    with np.errstate(invalid="ignore"):
        limit = float(np.maximum(values.max(initial=0), -values.min(initial=0)))
    return (0, limit) if math.isfinite(limit) else (kinds_in(values), math.inf)


def _source(node: Node, forbidden: int) -> tuple[_Range, int]:
    """The range of an input or constant, and the kinds to test it for."""
    if isinstance(node, nodes.Constant):
        present, limit = remembered(node.stored, _scanned, lambda: _scanned(node.values))
        # An Inf in a constant is a mask, and meant.
        wrong = present & forbidden & (NAN | INF * node.has_overflowed)
        return _Range(limit, present & ~wrong), wrong
    if isinstance(node, Probe):
        return _Range(0, NAN & ~forbidden), NAN & forbidden
    if isinstance(node, nodes.Input):
        is_tested = node.origin is not None and node.origin.is_tested
        return _any_value(node, (NAN | INF) & ~forbidden), 0 if is_tested else forbidden
    return _Range(0), 0


def _any_value(node: Node, tolerated: int) -> _Range:
    return _Range(math.inf if tolerated & INF else _largest(node.dtype), tolerated)


def _limit(node: Node, limits: list[float]) -> float | None:
    """A bound on the result's magnitude; None if the node may make a NaN or Inf of its own."""
    operation = getattr(node, "operation", "matmul")
    if _moves(node) or operation in _PASSING:
        return max(
            limit for limit, each in zip(limits, node.operands, strict=True) if each.dtype == node.dtype
        )
    if operation in _SQUASHING:
        return 4.0
    if operation in _NEARLY_PASSING:
        return limits[0] + 1
    # A narrow type may lack Inf, a sign or 0, and has NaN in their place.
    if not isinstance(node, nodes.Map) or dtypes.is_narrow(node.dtype):
        return None
    if operation == "cast" and _largest(node.operands[0].dtype) <= _largest(node.dtype):
        return limits[0]
    bound = math.inf
    if operation in ("add", "subtract", "cast"):
        bound = sum(limits) * _ROUNDING
        if operation != "cast" and min(limits) < _negligible(node.dtype):
            bound = min(bound, max(*limits, _largest(node.dtype)))
    elif operation == "multiply":
        bound = math.prod(limits) * _ROUNDING
    elif operation in ("sin", "cos", "tan") and limits[0] < math.inf:
        # No float comes nearer than 1e-19 to a pole of the tangent.
        bound = 1e20 if operation == "tan" else 1
    return bound if bound <= _largest(node.dtype) else None


def _results(graph: Graph) -> dict[Node, Shape]:
    """The nodes that compute each operator's results, with the shape in which the user knows them."""
    shapes = {output: output.shape for output in graph.outputs}
    for node in reversed(graph.nodes):
        for operand in node.operands:
            if operand.origin is not node.origin or isinstance(node, nodes.Update | nodes.Loop):
                shapes[operand] = operand.shape
            elif node in shapes and _moves(node):
                shapes.setdefault(operand, shapes[node] if _only_drops_axes(node) else operand.shape)
    return {node: shape for node, shape in shapes.items() if not _moves(node)}


def _only_drops_axes(node: Node) -> bool:
    if not isinstance(node, nodes.View):
        return False
    kept = [nodes.axis(number) for number, size in enumerate(node.shape) if size != 1]
    sizes = [[size for size in each.shape if size != 1] for each in (node, node.operands[0])]
    entries = [entry for entry, size in zip(node.index, node.operands[0].shape, strict=True) if size != 1]
    return entries == kept and sizes[0] == sizes[1]
