"""Where an FX node came from."""

from typing import Any

from inloco._graph.origin import Origin, stamped
from inloco._torch.nodes import operator_name


def origin_of(node: Any) -> Origin:
    return stamped(Origin(operator_name(node), f"node {node.name!r}", node.name))
