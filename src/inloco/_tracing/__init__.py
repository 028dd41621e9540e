"""Tracing Python functions into graphs, and the programs that result."""
