"""Tracing `range`, `while_loop` and `cond`: bodies that Python runs once, and compiled code many times."""
