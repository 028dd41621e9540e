"""A check's result as people read it."""
