"""Sizes that come from data, inside one plan.

Such a size is a *count*: a symbol that the run reads, with a limit for which memory is laid out. It may be 0.
Where a node cannot serve one (`_graph/counts.py`), or real sizes would pay, the model is cut.
"""

from __future__ import annotations

from collections.abc import Sequence

from inloco._base import guards
from inloco._base.errors import UnsupportedError
from inloco._base.guards import DependsOnData
from inloco._base.symbolic import Integer, product
from inloco._graph import nodes
from inloco._graph.counts import size_symbols, why_unserved
from inloco._graph.nodes import made_after
from inloco._graph.scan_loop import ScanLoop, ScanResult
from inloco._graph.sequences import Compaction, Ranking, Scan, Suppression
from inloco._models.arguments import integers
from inloco._tracing.counts import read_count
from inloco._tracing.tensor import Tensor
from inloco._tracing.trace import NeedsValues, current_trace

# The most that a tensor may have at the limits of its counts. Past it, memory for the real sizes is worth a
# graph break.
_ELEMENT_LIMIT = 1 << 21
# Proofs take time in the square of the number of counts.
_COUNT_LIMIT = 128
# The other opaque operators have so much work that a break costs little.
_LIGHT = (Compaction, Ranking, Scan, ScanLoop, ScanResult, Suppression)


def counted(value: nodes.Node, limit: Integer, low: int = 0) -> Integer:
    """A single int64 of at most `limit`, as a size. If it is below `low`, the size may be `low` instead."""
    trace = current_trace()
    try:
        return integers(Tensor(value))[0]
    except NeedsValues:
        if not trace.may_count:
            raise
    except UnsupportedError:
        # Inside a jitted function, it follows from more than can be fixed.
        if trace.may_break:
            raise
    return read_count(value, limit, low)


def check_counts(results: Sequence[Tensor], start: int) -> None:
    """Raises `DependsOnData` unless the nodes made since `start` serve for all values of the counts."""
    trace = current_trace()
    counts = trace.guards.counts.keys()
    if len(counts) > _COUNT_LIMIT:
        raise DependsOnData
    for node in made_after(start, [*(each.node for each in results), *trace.effects]):
        if not counts.isdisjoint(frozenset().union(*map(size_symbols, (node, *node.operands)))):
            size = product(node.shape)
            is_small = not guards.has_counts(size) or guards.is_always_at_most(size, _ELEMENT_LIMIT)
            is_light = isinstance(node, _LIGHT) or not isinstance(node, nodes.Opaque)
            if not (is_light and is_small) or why_unserved(node):
                raise DependsOnData
