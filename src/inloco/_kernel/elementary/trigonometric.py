"""Sine, cosine and tangent."""

from inloco._kernel.elementary import coefficients
from inloco._kernel.elementary.angle_reduction import reduce_angle
from inloco._kernel.elementary.floats import clamp, flip_sign, has_sign_bit, sign_bit
from inloco._kernel.elementary.polynomial import evaluate, evaluate_odd, polynomial
from inloco._kernel.ir import Value


def _parity_as_sign(count: Value) -> Value:
    return count << (8 * count.dtype.itemsize - 1)


def sin(x: Value) -> Value:
    half_turns, reduced = reduce_angle(abs(x), 2)
    sine = evaluate_odd(coefficients.SIN_TO_QUARTER_TURN, reduced, reduced * reduced)
    return flip_sign(clamp(sine, -1, 1), _parity_as_sign(half_turns) ^ sign_bit(x))


def cos(x: Value) -> Value:
    """From two short polynomials: a shifted sine would be noisy in the last place near 0."""
    builder = x.builder
    quadrant, reduced = reduce_angle(abs(x), 4)
    square = reduced * reduced
    sine = evaluate_odd(coefficients.SIN, reduced, square)
    cosine = builder.fma(square, evaluate(coefficients.COS, square), 1)
    chosen = builder.select(has_sign_bit(_parity_as_sign(quadrant)), sine, cosine)
    # Negative in quadrants 1 and 2.
    return flip_sign(chosen, _parity_as_sign((quadrant + 1) >> 1))


def tan(x: Value) -> Value:
    """A ratio of polynomials, which odd quadrants turn over and negate: one division either way."""
    builder = x.builder
    quadrant, reduced = reduce_angle(abs(x), 4)
    square = reduced * reduced
    numerator, denominator = coefficients.TAN[x.dtype]
    opposite = builder.fma(reduced * square, polynomial(square, numerator[1:]), reduced)
    adjacent = polynomial(square, denominator)
    parity = _parity_as_sign(quadrant)
    is_odd = has_sign_bit(parity)
    ratio = builder.select(is_odd, adjacent, opposite) / builder.select(is_odd, opposite, adjacent)
    return flip_sign(ratio, parity ^ sign_bit(x))
