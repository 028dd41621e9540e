"""Rules."""

from __future__ import annotations

from inloco._compiler.whole.rule import Rule
from inloco._graph.nodes import Node

RULES: dict[type[Node], Rule] = {}
