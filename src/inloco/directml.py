"""DirectML's operator descriptions and graphs of them, compiled into programs."""

import dataclasses
from typing import Any

from inloco._directml.description import describe
from inloco._directml.graph import compile_graph
from inloco._directml.parameters import snapshot
from inloco._directml.table import TABLE
from inloco._dispatch.interface import Interface
from inloco._dispatch.program import Program
from inloco._graph.origin import Origin, originating_from, stamped
from inloco._tracing.options import Options
from inloco._tracing.tensor import Tensor
from inloco._tracing.trace import call_site

__all__ = ["OPERATOR_TYPES", "compile_graph", "compile_operator"]

OPERATOR_TYPES: tuple[str, ...] = tuple(sorted(TABLE))


def compile_operator(type: str, **fields: Any) -> Program:
    """A program for one DirectML operator. Its inputs are the tensor fields, in DirectML's order.

    `type` is one of `OPERATOR_TYPES`, and `fields` are those of its struct without the counts:
    tensors as `TensorDesc`, `ScaleBias=(scale, bias)`, enums as strings without their prefix, and
    `FusedActivation` as a type or a pair of a type and a dict of its fields. Lower-case keywords
    are the options of `jit`, such as `threads` and `device`.
    """
    return _operator_program(type, fields, call_site())


def _operator_program(type: str, given: dict[str, Any], place: str) -> Program:
    origin, fields = Origin(type if type in OPERATOR_TYPES else "compile_operator", place), dict(given)
    with originating_from(origin):
        option_names = {field.name for field in dataclasses.fields(Options)} & fields.keys()
        options = Options(**{name: fields.pop(name) for name in option_names})
        description = describe(type, fields)
        options.refuse_unknown([type, *description.inputs])

    def function(*tensors: Tensor) -> Tensor | tuple[Tensor, ...]:
        with originating_from(stamped(origin)):
            results = description.compute(*tensors)
        return results[0] if len(results) == 1 else results

    outputs = description.outputs
    program = Program(function, Interface(type, description.inputs, list(outputs), outputs), options)
    recipe = ("DirectML operator", type, snapshot(fields) | options.keywords(), place)
    program._recipe = lambda: recipe
    return program
