"""Makes an artifact serve a C caller, by more instructions around its own.

Before its prologue they read the known inputs, test that the variant serves them, and give the artifact its
sizes and addresses. After the prologue they say what memory the call needs. Before the body they number the
random draws, and after it they give the sizes that came from data.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from inloco._artifact.artifact import Artifact
from inloco._artifact.image import KERNEL_ENTRY, Image
from inloco._artifact.instructions import Base, Header, Opcode
from inloco._base.symbolic import Integer, Symbol, product, symbols_of
from inloco._c_export.building import Built, ranges_by_symbol
from inloco._c_export.layout import WORD_BYTES, Layout, Model, Tensor
from inloco._c_export.numbers import tabulated
from inloco._c_export.state import State
from inloco._c_export.weights import Weights
from inloco._compiler.assembler import Assembler
from inloco._dispatch.preparing import Variant
from inloco._tracing.draws import Stream
from inloco._tracing.input_symbols import SYMBOL_LIMIT
from inloco._tracing.traced import Traced
from inloco._tracing.variable import Variable


class Linked(NamedTuple):
    artifact: Artifact
    instructions: bytes
    table: bytes
    # The word of the table that takes the model's address.
    model_word: int
    hidden: int


@dataclass(frozen=True)
class Shared:
    """What all variants of one export use."""

    built: Built
    layout: Layout
    state: State
    # Where each image starts among the kernels, by its code.
    offsets: Mapping[bytes, int]
    weights: Weights


class Linking(Assembler):
    def __init__(self, variant: Variant, shared: Shared) -> None:
        artifact, traced = variant.compiled.artifact, variant.traced
        super().__init__(0)
        self._shared, self._inputs = shared, shared.built.inputs
        self.table[:] = memoryview(artifact.table).cast("q")
        self._variables = self.table[Header.VARIABLES]
        words, body = memoryview(artifact.instructions).cast("i").tolist(), self.table[Header.BODY]
        self._model = self.named(model_word := self._new_word())
        self._weights = self._load(Model.WEIGHTS)
        self._read_shapes(traced)
        self._read_values(traced)
        self._give_addresses(artifact)
        for symbol, word in artifact.parameters.items():
            # The others are the strides of declarations.
            is_read = symbol in self._words
            self.publish(word, self.word(symbol if is_read else variant.compiled.guards.examples[symbol]))
        self._prologue += words[:body]
        hidden = [*self._variable_addresses(), *self._number_addresses(traced)]
        self._body += words[body:]
        arrays = shared.layout.array_count(len(hidden))
        self._store_all(shared.layout.arrays + 1 + len(self._inputs), hidden)
        self._store_all(shared.layout.arrays + arrays - 2, [self._address(shared.layout.counts)])
        self._describe_tensors(traced)
        self._give_counted_sizes(traced, Base.ARENA + arrays - 2, Base.ARENA + arrays - 1)
        assert not self.parameters
        self.linked = Linked(artifact, *self.finish(), model_word, len(hidden))

    def _address(self, word: int) -> Integer:
        return self._model + word * WORD_BYTES

    def _load(self, word: int) -> Integer:
        return self._load_from(self._address(word))

    def _load_from(self, address: Integer) -> Integer:
        operand, target = self.operand(address), self._new_word()
        self._write(self._prologue, Opcode.READ, target, 0, [operand])
        return self.named(target)

    def _store_all(self, first: int, values: Sequence[Integer]) -> None:
        for word, value in enumerate(values, first):
            self._write(
                self._prologue, Opcode.WRITE, 0, 0, [*map(self.operand, (self._address(word), value))]
            )

    def _require(self, opcode: int, left: Integer, right: Integer) -> None:
        self.guard(self.apply(opcode, self.word(left), self.word(right)), True)

    def _bind(self, size: Integer, value: Integer) -> None:
        if isinstance(size, Symbol) and size not in self._words:
            self.define(size, self.word(value))
            self._require(Opcode.AT_LEAST, value, size.low or 0)
        else:
            self._require(Opcode.EQUAL, size, value)

    def _read_shapes(self, traced: Traced) -> None:
        for position in range(len(self._inputs)):
            for word, size in enumerate(traced.inputs[position].shape, _known(position) + Tensor.SHAPE):
                self._bind(size, self._load(word))

    def _read_values(self, traced: Traced) -> None:
        """A steering input has one element, which the known tensor holds without its sign."""
        for position, data in traced.fixed_inputs.items():
            fixed = int.from_bytes(data.ljust(WORD_BYTES, b"\0"), "little", signed=True)
            self._bind(fixed, self._load(_known(position)))
        for element in traced.input_symbols:
            value, dtype = self._load(_known(element.position)), self._inputs[element.position].dtype
            if dtype.kind == "i" and dtype.itemsize < WORD_BYTES:
                half = 1 << (8 * dtype.itemsize - 1)
                value = self.atom((value + half) % (2 * half) - half)
            if element.symbol is None:
                self._bind(element.factor, value)
            else:
                self._bind(element.symbol, value * element.factor)
                self._require(Opcode.AT_LEAST, SYMBOL_LIMIT - 1, element.symbol)

    def _give_addresses(self, artifact: Artifact) -> None:
        kernels, shared = self._load(Model.KERNELS), self._shared
        images = [each for each in artifact.kernels if isinstance(each, Image)]
        offsets = [(kernels, shared.offsets[each.code] + each.entries[KERNEL_ENTRY]) for each in images]
        offsets += [(self._weights, shared.weights.offset_of(each)) for each in artifact.constants]
        for word, (start, offset) in enumerate(offsets, Header.WORDS):
            self._write(self._prologue, Opcode.ADD, word, 0, [self.operand(start), self.operand(offset)])

    def _in_state(self, variable: Variable | Stream) -> Integer:
        return self._address(self._shared.layout.state) + self._shared.state.offset_of(variable)

    def _variable_addresses(self) -> list[Integer]:
        read_only, weights = self._shared.state.read_only, self._shared.weights
        return [
            self._weights + weights.offset_of(read_only[at]) if at in read_only else self._in_state(variable)
            for at, variable in enumerate(self._shared.built.captured)
        ]

    def _number_addresses(self, traced: Traced) -> list[Integer]:
        row = self._row_of_numbers(traced) if traced.steps or traced.reshapes else 0
        return [
            row + (1 + at) * WORD_BYTES if scalar.stream is None else self._draw(scalar.stream, at)
            for at, scalar in enumerate(traced.scalars)
        ]

    def _row_of_numbers(self, traced: Traced) -> Integer:
        numbers = tabulated(traced, ranges_by_symbol(traced, self._inputs))
        index: Integer = 0
        for symbol, values in numbers.ranges.items():
            index = index * len(values) + (symbol - values.start) // values.step
        start = self._weights + self._shared.weights.offset_of(numbers.rows)
        row = self.atom(start + index * numbers.rows.strides[0])
        self._bind(1, self._load_from(row))
        return row

    def _draw(self, stream: Stream, place: int) -> Integer:
        """The address of the draw's number. It is a copy of the count, since a run may draw again."""
        counter, address = self._in_state(stream), self._address(self._shared.layout.draws + place)
        self.emit(Opcode.READ, count := self.new_variable(), [self.operand(counter)])
        self.emit(Opcode.WRITE, 0, [self.operand(address), self.holding(count)])
        self.emit(Opcode.WRITE, 0, [self.operand(counter), (count, self.word(1))])
        return address

    def _describe_tensors(self, traced: Traced) -> None:
        outputs = self._shared.built.outputs
        rooms = [*traced.inputs[: len(self._inputs)], *(traced.rooms or traced.outputs)[: len(outputs)]]
        for number, (declared, room) in enumerate(zip([*self._inputs, *outputs], rooms, strict=True)):
            needed = declared.strided_bytes or product(room.shape) * room.dtype.itemsize
            self._store_all(_known(number) + Tensor.BYTES, [needed])
        for number, output in enumerate(traced.outputs[: len(outputs)], len(self._inputs)):
            shape = [*map(traced.guards.upper_bound, output.shape)]
            self._store_all(_known(number) + Tensor.RANK, [len(shape), *shape])

    def _give_counted_sizes(self, traced: Traced, counts: int, outputs: int) -> None:
        """`counts` and `outputs` are the variables that hold those arrays."""
        for number, count in enumerate(traced.counts):
            self.emit(
                Opcode.READ, variable := self.new_variable(), [(counts, self.word(number * WORD_BYTES))]
            )
            self.define(count, variable)
        for number in traced.open_outputs:
            for word, size in enumerate(traced.outputs[number].shape, number * Tensor.WORDS + Tensor.SHAPE):
                if not symbols_of(size).isdisjoint(traced.counts):
                    self.emit(Opcode.WRITE, 0, [(outputs, self.word(word * WORD_BYTES)), self.operand(size)])


def _known(number: int) -> int:
    return Model.KNOWN + number * Tensor.WORDS
