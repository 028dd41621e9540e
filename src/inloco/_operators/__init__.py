"""The operators. Each is one function over the primitives, and no back end hears of it."""

from inloco._operators import numpy_rules, numpy_spellings

numpy_spellings.register()
numpy_rules.register()
