"""Which of the arrays that a function makes for itself are NumPy's, and which are traced.

One that is made from constants starts as NumPy's, and one that is made from sizes starts as a tensor. If that
turns out to be the wrong kind, the function is traced again with the other kind at that call site. No choice
outlives the trace, so results never depend on earlier calls.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from inloco._base import dtypes, guards
from inloco._base.symbolic import Symbol
from inloco._graph import nodes
from inloco._graph.elements import OPERATIONS
from inloco._graph.nodes import Node

# The file, line and instruction of each of the user's frames.
Site = tuple[tuple[str, int, int], ...]
_PLAIN_NODES = (
    *(nodes.Constant, nodes.Blank, nodes.Formula, nodes.Map, nodes.View, nodes.Choose),
    *(nodes.Gather, nodes.Update, nodes.Reduce, nodes.Opaque),
)


class Retrace(BaseException):
    """A call site needs the other kind of array. The user's handlers let it pass."""


class Table(NamedTuple):
    """A tensor that NumPy could have made instead, had its `symbols` been fixed."""

    site: Site
    tensor: Any
    symbols: frozenset[Symbol]


@dataclass
class FreshArrays:
    # The sites that NumPy serves although they take sizes, and those whose result then becomes a tensor.
    real: set[Site] = field(default_factory=set)
    traced: set[Site] = field(default_factory=set)
    # Those whose array has entered a loop, a branch or another jitted function as a constant.
    lent: set[Site] = field(default_factory=set)
    # Those of the present trace, by their first node.
    tables: dict[Node, Table] = field(default_factory=dict)

    def make_traced(self, site: Site) -> None:
        """Returns only if that has been tried."""
        if site not in self.traced:
            self.traced.add(site)
            raise Retrace

    def make_real(self, tensor: Any, size_inputs: Collection[Node], or_all: bool = True) -> None:
        """Ends the trace if NumPy could compute it. `or_all` is for one with just a table's shape."""
        parts = [each.node for each in tensor.parts] if self.tables else []
        sources = self._sources(parts, size_inputs) if parts else {}
        if parts and all(each in sources for each in parts):
            sites = [site for each in parts for site in sources[each]]
            self._retrace(sites or [each.site for each in self.tables.values() if or_all])

    def review(self, results: Sequence[Node], size_inputs: Collection[Node]) -> None:
        """Leaves a table to NumPy if its sizes were fixed anyway, or if a kernel would round it otherwise."""
        if not self.tables:
            return
        tables = self.tables.values()
        sources = self._sources([*results, *(each.tensor._node for each in tables)], size_inputs)
        sites = {site for node, found in sources.items() if found and _is_inexact(node) for site in found}
        sites.update(*(sources.get(each.operands[-1], ()) for each in sources if _may_fail_check(each)))
        sites.update(
            each.site
            for each in tables
            if each.tensor._node in sources and each.symbols and all(map(_is_fixed, each.symbols))
        )
        self._retrace(sites)

    def _retrace(self, sites: Iterable[Site]) -> None:
        if new := set(sites) - self.real:
            self.real |= new
            raise Retrace

    def _sources(self, roots: Sequence[Node], size_inputs: Collection[Node]) -> dict[Node, frozenset[Site]]:
        """The nodes that depend on no data, each with the tables that it comes from."""
        sources: dict[Node, frozenset[Site]] = dict.fromkeys(size_inputs, frozenset())
        for node in nodes.ancestors(roots):
            if node in self.tables:
                sources[node] = frozenset([self.tables[node].site])
            elif isinstance(node, _PLAIN_NODES) and all(each in sources for each in node.operands):
                sources[node] = frozenset().union(*(sources[each] for each in node.operands))
        return sources


def _is_fixed(symbol: Symbol) -> bool:
    return isinstance(guards.resolve(symbol), int)


def _may_fail_check(node: Node) -> bool:
    """A table such as `1 / np.arange(n)` is a constant to a checked run, and its Inf a mask."""
    is_checked = node.origin is not None and bool(node.origin.forbidden)
    return is_checked and isinstance(node, nodes.Map) and node.operation in ("divide", "sqrt")


def _is_inexact(node: Node) -> bool:
    if not dtypes.is_float(node.dtype):
        return False
    if not isinstance(node, nodes.Map):
        return isinstance(node, nodes.Opaque) or getattr(node, "operation", "") in ("add", "multiply")
    # A cube is two products here, and `pow` in NumPy.
    is_power = node.origin is not None and node.origin.operator == "power"
    is_cube = is_power and node.operation == "multiply" and len(set(node.operands)) > 1
    return is_cube or not OPERATIONS[node.operation].exact
