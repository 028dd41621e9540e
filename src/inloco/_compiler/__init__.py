"""From a graph of primitives to a plan: fusion, placement and the arena."""
