"""The meaning of the primitives, in plain NumPy. It folds constants and is the tests' oracle."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from inloco._artifact.checks import index_error
from inloco._base import dtypes, guards
from inloco._base.dtypes import Array
from inloco._base.symbolic import Integer, Symbol, evaluate
from inloco._graph import nodes
from inloco._graph.elements import OPERATIONS, identity_of, ufunc_of
from inloco._graph.in_place_loop import InPlaceLoop, LoopResult
from inloco._graph.nodes import Node
from inloco._graph.origin import originating_from
from inloco._graph.scan_loop import BranchScan, ScanLoop, ScanResult, WhileScan


def interpret(
    roots: Sequence[Node], inputs: Sequence[Any], sizes: Mapping[Symbol, int], effects: Sequence[Node] = ()
) -> list[Array]:
    values: dict[Node, Array] = {}
    loop_results: dict[Node, list[Array]] = {}
    for node in nodes.ancestors([*roots, *effects]):
        if isinstance(node, nodes.Input):
            values[node] = np.asarray(inputs[node.position])
        elif isinstance(node, nodes.Count):
            sizes = guards.with_count(sizes, node.symbol, int(values[node.operands[0]]))
        elif isinstance(node, InPlaceLoop):
            loop_results[node] = _run_in_place_loop(
                node, [values[operand] for operand in node.operands], sizes
            )
        elif isinstance(node, ScanLoop):
            loop_results[node] = _run_scan_loop(node, [values[operand] for operand in node.operands], sizes)
        elif isinstance(node, ScanResult | LoopResult):
            values[node] = loop_results[node.operands[0]][node.which]
        else:
            with np.errstate(all="ignore"), originating_from(node.origin):
                result = _meaning(node, [values[operand] for operand in node.operands], sizes)
                shape = [evaluate(size, sizes) for size in node.shape]
                values[node] = np.broadcast_to(np.asarray(result).astype(node.dtype, copy=False), shape)
    return [values[root] for root in roots]


def _run_in_place_loop(node: InPlaceLoop, operands: list[Array], sizes: Mapping[Symbol, int]) -> list[Array]:
    for step in range(evaluate(node.steps, sizes)):
        if node.flag is not None and not operands[node.flag]:
            break
        inner = guards.with_count(sizes, node.counter, step)
        operands[: node.states] = interpret(node.body.outputs, operands, inner, node.body.effects)
    return operands


def _run_scan_loop(node: ScanLoop, operands: list[Array], sizes: Mapping[Symbol, int]) -> list[Array]:
    history, steps = [], evaluate(node.steps, sizes)
    if isinstance(node, BranchScan):
        half = len(node.body.outputs) // 2
        taken = node.body.outputs[:half] if operands[0] else node.body.outputs[half:]
        return [each[None] for each in interpret(taken, operands, sizes)]
    for step in range(steps):
        seen = [each[::way][step] if way else each for each, way in zip(operands, node.reading, strict=True)]
        history.append(interpret(node.body.outputs, seen, sizes))
        operands[: node.states] = history[-1][: node.states]
        if isinstance(node, WhileScan) and not operands[0]:
            history += history[-1:] * (steps - len(history) if any(node.writing) else 0)
            break
    columns = zip(*history, strict=True)
    return [
        np.stack(each[::way]) if way else each[-1] for each, way in zip(columns, node.writing, strict=True)
    ]


def _from_start(positions: Array, size: int) -> Array:
    outside = positions[(positions < -size) | (positions >= size)]
    if outside.size:
        raise index_error(outside[0], size)
    return positions % size


def written_index(
    node: nodes.Update, positions: Sequence[Array], sizes: Mapping[Symbol, int]
) -> tuple[Array, ...]:
    """Where an update puts each element of its value, for positions that are in range."""
    value = node.operands[1]
    shape = [evaluate(size, sizes) for size in value.shape]
    return tuple(np.broadcast_to(each, shape) for each in _on_grid(node.index, value, sizes, positions))


def _on_grid(
    formulas: Iterable[Integer], node: Node, sizes: Mapping[Symbol, int], more_axes: Sequence[Array] = ()
) -> list[Any]:
    grid = np.indices([evaluate(size, sizes) for size in node.shape], dtype=np.int64, sparse=True)
    bindings = {
        **sizes,
        **{nodes.axis(number): positions for number, positions in enumerate([*grid, *more_axes])},
    }
    return [evaluate(formula, bindings) for formula in formulas]


def _meaning(node: Node, operands: list[Array], sizes: Mapping[Symbol, int]) -> Any:
    match node:
        case nodes.Constant():
            return node.values
        case nodes.Blank() | nodes.Verify():
            return 0
        case nodes.Formula():
            return _on_grid([node.value], node, sizes)[0]
        case nodes.Map(operation="cast" | "bitcast"):
            return OPERATIONS[node.operation].meaning(operands[0], node.dtype)
        case nodes.Map():
            operation = OPERATIONS[node.operation]
            if not operation.moves_bits:
                operands = [operand.astype(dtypes.widened(operand.dtype), copy=False) for operand in operands]
            return operation.meaning(*operands)
        case nodes.View():
            return operands[0][tuple(_on_grid(node.index, node, sizes))]
        case nodes.Choose():
            return np.where(_on_grid([node.condition], node, sizes)[0], *operands)
        case nodes.Gather():
            index = _on_grid(node.index, node, sizes)
            for axis, positions in zip(node.looked_up, operands[1:], strict=True):
                index[axis] = _from_start(positions, operands[0].shape[axis])
            return operands[0][tuple(index)]
        case nodes.Update():
            result = operands[0].copy()
            limits = [evaluate(limit, sizes) for limit in node.limits]
            result[written_index(node, list(map(_from_start, operands[2:], limits)), sizes)] = operands[1]
            return result
        case nodes.Reduce():
            exact = dtypes.FLOAT64 if dtypes.is_float(node.dtype) else node.dtype
            if not operands[0].size:
                return identity_of(node.operation, node.dtype)
            return ufunc_of(node.operation).reduce(operands[0], node.axes, dtype=exact, keepdims=True)
        case nodes.Opaque():
            return node.meaning(operands, sizes)
    raise AssertionError(f"no meaning for {node}")
