"""Finding a mixed-precision form of a model, writing it, and verifying what was written."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from inloco._base.destinations import check_destination
from inloco._base.dtypes import FLOAT32, Array
from inloco._base.errors import ArgumentError, InlocoError
from inloco._base.forks import cached_property
from inloco._check.examination import Examination, Expected, Progress
from inloco._check.meter import extreme_of
from inloco._check.results import ClampedConstant, Fix, KeptNode
from inloco._check.search import Outcome, Search
from inloco._check.stepping import rounded_names
from inloco._check.trial import Precisions
from inloco._models.blocks import Node
from inloco._onnx.loading import read_onnx
from inloco._onnx.mixing import Mixer, Mixture
from inloco._onnx.model import fixed_initializers
from inloco._onnx.outline import OnnxOutline
from inloco._onnx.precision import INDIFFERENT, TYPE_ATTRIBUTES, roles_of
from inloco._onnx.saving import Draft, drafting, files_of

# Where nodes must be kept for accuracy, the search aims at these shares of the tolerance, until the written
# model meets it. The first leaves room for other inputs, and for runtimes that round in other places.
_AIMS = (0.7, 0.5, 0.25, 0.0)
# Keeping this share of the multiply-adds in float32 is as bad as keeping one more node.
_SHARE_PER_NODE = 0.002
# A positive constant must be this large to be taken for a mask.
_POSITIVE_MASK = 1e8


class _Unmet(Exception):
    """No model can be written, for the reason given."""


class Fixer:
    """`sets` are the input sets, if they can be read again. Otherwise they are kept."""

    def __init__(
        self,
        examination: Examination,
        destination: str | os.PathLike[str],
        sets: Sequence[Mapping[str, Any]] | None,
        progress: Progress,
    ) -> None:
        if not isinstance(destination, str | os.PathLike) or "\0" in os.fsdecode(destination):
            raise ArgumentError(f"fix must be a path, not {destination!r}")
        assert isinstance(examination.outline, OnnxOutline) and examination.dtype is not None
        self._examination, self._outline, self._dtype = examination, examination.outline, examination.dtype
        self._path, self._sets, self._progress = Path(os.fsdecode(destination)), sets, progress
        check_destination(self._path, ".onnx", files_of(self._outline.file))
        self._tallies, self._work = examination.survey.tallies, examination.survey.multiply_adds
        self._entries = {key: entry for entry in self._outline.entries for key in entry.keys}
        self._inputs: list[Sequence[Array]] = []
        self._expected: list[Expected] = []
        # The numbers of the input sets. The one that last missed the target comes first.
        self._order: list[int] = []
        self._runs = 0

    def add(self, inputs: Sequence[Array], expected: Expected) -> None:
        self._inputs += [inputs] * (self._sets is None)
        self._order.append(len(self._expected))
        self._expected.append(expected)

    def _input_set(self, number: int) -> Sequence[Array]:
        return self._inputs[number] if self._sets is None else self._examination.arrays(self._sets[number])

    def fix(self) -> Fix:
        types = {name: each.dtype for name, each in self._tallies.items() if each.dtype is not None}
        floats = {name for name, dtype in types.items() if dtype == FLOAT32}
        names = cache(lambda node: rounded_names(node, roles_of(node, self._dtype)) & floats)
        finite = {
            name
            for name, each in self._tallies.items()
            if (found := each.statistics) and not found.nan + found.inf
        }
        self._precisions = Precisions(names, (), dict(self._masks(finite & floats)), finite)
        self._mixture = Mixture(self._dtype, (), types, self._precisions.clamps)
        self._nodes = [node for node in self._outline.block.all_nodes if node in self._work and names(node)]
        if not self._nodes:
            has_floats = any(floats.intersection((*node.inputs, *node.outputs)) for node in self._work)
            reason = (
                f"none of its operators takes {self._dtype} in its opset"
                if has_floats
                else "it has no float32"
            )
            return Fix(None, f"Nothing was written: the model cannot be converted, as {reason}.")
        try:
            for wide, widened, chosen in self._candidates():
                if fix := self._written(wide, widened, chosen):
                    return fix
            failure = "the tolerance cannot be met, even with every node in float32"
        except _Unmet as unmet:
            failure = str(unmet)
        if any(map(self._outline.draws, self._work)):
            failure += ", as the model draws at random"
        return Fix(None, f"Nothing was written: {failure}.")

    def _masks(self, floats: Collection[str]) -> Iterator[tuple[str, float]]:
        """A mask has one huge value, and zeros. Half the type's range leaves room to add scores to it."""
        limits, model = self._examination.meter.limits, self._outline.file.proto
        replaceable = {each.name for each in model.graph.initializer} - fixed_initializers(model)
        filled = (node.outputs[0] for node in self._work if self._outline.fills(node))
        for name in (*self._outline.constants, *filled):
            found = self._tallies[name].statistics
            if name not in floats or name in replaceable or not found:
                continue
            is_mask = found.peak >= _POSITIVE_MASK or (found.maximum or 0) <= 0
            if is_mask and found.smallest == found.peak >= limits.overflow:
                yield name, 2.0 ** math.floor(math.log2(limits.largest))

    # The search

    def _candidates(self) -> Iterator[tuple[Collection[Node], Mapping[Node, str], Collection[Node]]]:
        """Ever safer choices: the nodes in float32, those of them kept for range, and those for accuracy."""
        tolerance, limits = self._examination.tolerance, self._examination.meter.limits
        first = self._measure((), tolerance)
        forced = {
            node: name
            for node, name in first.widened.items()
            if not name or ((found := self._tallies[name].statistics) and found.peak >= limits.overflow)
        }
        if first.error <= tolerance:
            yield first.widened, first.widened, ()
        if (noise := self._unconverted[1]) > tolerance:
            raise _Unmet(
                f"the tolerance cannot be met, since two runs in float32 already differ by {noise:.2g}"
            )
        free, total = [node for node in self._nodes if node not in forced], self._work.total() or 1
        search = Search(
            free,
            {node: 1 + self._work[node] / total / _SHARE_PER_NODE for node in free},
            lambda wide, target: self._measure({*wide, *forced}, target),
            lambda narrow: self._weigh(set(self._nodes).difference(narrow)),
        )
        for aim in _AIMS:
            chosen, outcome = search.meet(aim * tolerance, self._suspects(free) if aim == _AIMS[0] else ())
            widened = {**forced, **outcome.widened}
            yield chosen | widened.keys(), widened, chosen
        yield self._nodes, forced, free

    def _suspects(self, nodes: Sequence[Node]) -> list[Node]:
        """Those that lose accuracy by themselves or whose values are missed, and their readers."""
        causes = {name for name, each in self._tallies.items() if each.breaks or each.causes["loss"]}
        causes -= {name for name in self._outline.constants if not self._tallies[name].breaks}
        return [node for node in nodes if not causes.isdisjoint((*node.inputs, *node.outputs))]

    def _run(self, wide: Collection[Node], number: int) -> tuple[list[Array] | None, dict[Node, str]]:
        self._progress("searching", self._runs, None)
        self._runs += 1
        trial = self._examination.trial(replace(self._precisions, wide=wide), self._expected[number])
        return trial.run(self._input_set(number)), trial.widened

    def _errors(self, outputs: Sequence[Array] | None, number: int) -> list[float]:
        expected, meter = self._expected[number], self._examination.meter
        if outputs is None:
            return [math.inf]
        differences = map(meter.difference, expected.outputs, outputs, expected.peaks)
        return [
            each.error_against(tally.size)
            for each, tally in zip(differences, self._examination.outputs, strict=True)
        ]

    def _measure(self, wide: Collection[Node], target: float) -> Outcome:
        widened: dict[Node, str] = {}
        worst, pending = 0.0, list(self._order)
        while pending:
            number = pending.pop(0)
            outputs, more = self._run({*wide, *widened}, number)
            if more:
                # What has run so far did so with other precisions.
                widened |= more
                worst, pending = 0.0, list(self._order)
            elif (worst := max(worst, *self._errors(outputs, number))) > target:
                self._order.sort(key=lambda each: each != number)
                break
        return Outcome(worst, widened)

    def _weigh(self, wide: Collection[Node]) -> float:
        number = self._order[0]
        return sum(error * error for error in self._errors(self._run(wide, number)[0], number))

    # The written model

    def _tidied(self, narrow: set[Node]) -> set[Node]:
        """Without the nodes that would only make a narrow tensor for a cast to widen again."""
        nodes = self._outline.block.all_nodes
        made = {name for node in narrow for name in node.outputs}
        wanted = {name for node in narrow for block in node.blocks for name in block.outputs}
        kept = set(narrow)
        # A node's readers come after it, or lie in subgraphs, which are listed last.
        for node in reversed(nodes):
            is_copy = node.operator == "Identity" and node.inputs[0] not in made
            if (is_copy or node.operator in TYPE_ATTRIBUTES) and node.outputs[0] not in wanted:
                kept.discard(node)
            if node in kept:
                wanted.update(
                    node.inputs if node.operator == "Cast" else self._precisions.rounded_names(node)
                )
        return kept

    def _written(
        self, wide: Collection[Node], widened: Mapping[Node, str], chosen: Collection[Node]
    ) -> Fix | None:
        """None if the model misses the tolerance."""
        narrow = self._tidied(set(self._nodes).difference(wide))
        with drafting(self._path) as draft:
            mixer = Mixer(self._outline, replace(self._mixture, narrow=narrow), draft.store)
            draft.write(mixer.model())
            # Published models have flaws that runtimes pass over, and these are no reason to refuse a fix.
            if (complaint := draft.why_invalid()) and not self._unconverted[0]:
                raise _Unmet(f"onnx.checker refuses the converted model with {complaint!r}")
            if (error := self._error_of(draft)) > self._examination.tolerance:
                return None
            draft.keep()
        clamped = [
            ClampedConstant(entry.name, entry.scope, before, math.copysign(bound, before))
            for name, bound in self._precisions.clamps.items()
            if name in mixer.clamped
            and (entry := self._entries[name])
            and (found := self._tallies[name].statistics)
            for before in [extreme_of(found)]
        ]
        total = self._work.total()
        return Fix(
            str(self._path),
            None,
            tuple(self._kept(narrow, widened, chosen)),
            tuple(clamped),
            len(narrow),
            mixer.casts,
            sum(self._work[node] for node in narrow) / total if total else None,
            error,
        )

    def _error_of(self, draft: Draft) -> float:
        """From loading the file and running it as any other model."""
        worst = 0.0
        try:
            program = read_onnx(draft.path, None, self._examination.options).program()
            for number in range(len(self._expected)):
                self._progress("verifying", number, len(self._expected))
                # What is expected came from each seed's first draw.
                for count in program.variables.values():
                    count.fill(0)
                outputs = program.run(dict(zip(self._outline.inputs, self._input_set(number), strict=True)))
                worst = max(worst, *self._errors(list(outputs.values()), number))
        except InlocoError as error:
            raise _Unmet(f"the converted model fails with {str(error)!r}") from None
        self._progress("verifying", len(self._expected), len(self._expected))
        return worst

    @cached_property
    def _unconverted(self) -> tuple[str | None, float]:
        """What the checker has against the model with every node in float32, and the error that it has."""
        with drafting(self._path) as draft:
            draft.write(Mixer(self._outline, self._mixture, draft.store).model())
            return draft.why_invalid(), self._error_of(draft)

    def _kept(
        self, narrow: Collection[Node], widened: Mapping[Node, str], chosen: Collection[Node]
    ) -> Iterator[KeptNode]:
        convertible, types = set(self._nodes), self._mixture.types
        places = {key: place for place, key in enumerate(self._entries)}
        nodes = {next(filter(None, node.outputs)): node for node in self._outline.block.all_nodes}
        for key in sorted(nodes.keys() - self._outline.constants.keys(), key=places.__getitem__):
            node = nodes[key]
            used = node.outputs if node.operator in INDIFFERENT else (*node.inputs, *node.outputs)
            if node not in self._work:
                reason = "it did not run on these inputs"
            elif node in narrow or not any(types[name] == FLOAT32 for name in used if name in types):
                continue
            elif node in widened:
                reason = self._excess(node, widened[node])
            elif node in chosen:
                reason = "the tolerance needs it"
            elif node in convertible:
                reason = "only float32 follows it"
            else:
                reason = f"it cannot take {self._dtype} in this opset"
            yield KeptNode(self._entries[key].name, node.operator, self._entries[key].scope, reason)

    def _excess(self, node: Node, name: str) -> str:
        found, entry = self._tallies[name].statistics, self._entries.get(name)
        role = (
            "its result"
            if name in node.outputs
            else f"its operand {entry.tensor!r}"
            if entry
            else "a value that it takes or gives"
        )
        if found is None or found.peak < self._examination.meter.limits.overflow:
            return f"{role} would overflow {self._dtype}"
        return f"{role} reaches a magnitude of {found.peak:.4g}"
