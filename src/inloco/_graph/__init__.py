"""The primitives that operators are made of, and their reference interpreter."""
