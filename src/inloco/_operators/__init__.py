"""The operators. Each is one function over the primitives, and no back end hears of it."""
