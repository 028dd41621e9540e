"""The operators. Each is one function over the primitives, and no back end hears of it."""

from inloco._operators import numpy_rules, numpy_spellings, ufunc_methods

numpy_spellings.register()
numpy_rules.register()
ufunc_methods.register()

# NumPy's functions and the methods of tensors find these by name, so importing the package registers all.
from inloco._operators import (  # noqa: E402, F401
    activations,
    arithmetic,
    channel_norms,
    complex_arithmetic,
    complex_functions,
    complex_products,
    contractions,
    convolution,
    creation,
    differences,
    einsum,
    extremes,
    fft,
    functions,
    indexing,
    joining,
    library,
    logic,
    matmuls,
    normalisations,
    numerics,
    padding,
    pooling,
    python_numbers,
    quantisation,
    rearranging,
    recurrent,
    reductions,
    resizing,
    sampling,
    scans,
    scattering,
    searching,
    selecting,
    sorting,
    strided,
    types,
    variables,
    views,
)
