"""Terms as kernel IR. Each is computed once, in the outermost loop in which its variables are known."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import reduce

from inloco._base import dtypes
from inloco._base.dtypes import BOOL, FLOAT32, INT64, UINT32, UINT64
from inloco._base.symbolic import Integer, Symbol, extent_of, key_of, product
from inloco._base.target import Machine
from inloco._graph.elements import identity_of
from inloco._graph.origin import INF, NAN
from inloco._kernel import arithmetic, conversion
from inloco._kernel.byte_tables import look_up_bytes
from inloco._kernel.ir import Buffer, Value
from inloco._schedule import cost, replay, reporting
from inloco._schedule.access import Strip
from inloco._schedule.accumulator import Accumulator
from inloco._schedule.addresses import STATUS, Addresses
from inloco._schedule.gates import Sought, gate_of, sought_by
from inloco._schedule.loop_splitting import segments
from inloco._schedule.scope import Lanes, Scope
from inloco._schedule.stage import Term, is_byte_table, typical, walk

# The ends of a loop's span are multiples of this, and so of the lanes of any one register.
SPAN_MULTIPLE = 64


Body = Callable[[Scope, Sequence[Term]], None]


def eager_operands(term: Term) -> Sequence[Term]:
    """The operands that are needed even if no check is hit."""
    return term.operands[:1] if term.kind == "check" else term.operands


def _is_straight(term: Term) -> bool:
    """Whether its operands are computed before it, whatever their values."""
    return term.kind == "check" or (term.kind == "map" and term.detail != "seldom")


def _is_load(key: object) -> bool:
    return isinstance(key, Term) and key.plain.kind == "load"


class Emitter(Addresses):
    def __init__(self, machine: Machine, shares_sizes: bool = False) -> None:
        super().__init__(machine, shares_sizes)
        self._rows: dict[Term, Buffer] = {}
        self._rare_paths = 0
        self._tables: dict[bytes, Buffer] = {}

    # Terms

    def value(self, root: Term, scope: Scope) -> Value:
        return scope.values[root] if root in scope.values else self.values([root], scope)[0]

    def values(self, roots: Sequence[Term], scope: Scope) -> list[Value]:
        terms = walk(roots, lambda each: _is_straight(each) and each not in scope.values, eager_operands)
        self._load_pairs(terms, scope)
        may_defer = not self.machine.is_gpu and any(root.plain is not root for root in roots)
        run, probe = replay.Run(terms if may_defer else (), scope.values, self._rare_paths), replay.Probe()
        for term in terms:
            if term in run.deferred:
                value = scope.values[term] = scope.values[term.operands[0]]
                probe.take(conversion.widen(value, term.dtype), term.detail.kinds)
            elif term not in scope.values:
                scope.values[term] = self._compute(term, scope)
        if run.deferred:
            with self._when_any(probe.hits(), scope):
                self._replay(run, self._rereading(scope))
        return [scope.values[root] for root in roots]

    def padded(self, root: Term, scope: Scope, filler: float) -> Value:
        """A value for every lane of the scope, with `filler` in the idle ones."""
        value, lanes = self.value(root, scope), scope.lanes
        if lanes is None:
            return value
        value = self.builder.coerce(value, value.dtype, lanes.count)
        if lanes.active is None:
            return value
        return self.builder.select(
            self.builder.first_lanes(lanes.active, lanes.count, value.dtype), value, filler
        )

    def vectors(self, root: Term, scope: Scope, count: int) -> list[Value]:
        """The value in the scope's lanes and in those that follow, for loads at fixed distances."""
        lanes, builder = scope.lanes, self.builder
        assert lanes is not None
        if root.kind == "load" and lanes.active is None and cost.spacing(root, lanes.variable) == 1:
            first = replace(scope, lanes=None).having(lanes.variable, lanes.first)
            line = builder.moved(self.buffer(root.detail), self.integer(root.integers[0], first))
            size, stored = lanes.count * root.dtype.itemsize, conversion.memory_type(root.dtype)
            return [
                conversion.from_memory(builder.load(line, number * size, stored, lanes.count), root.dtype)
                for number in range(count)
            ]
        later = (replace(lanes, first=lanes.first + number * lanes.count) for number in range(count))
        return [self.value(root, scope.spreading(each)) for each in later]

    def hoist(self, roots: Sequence[Term], scope: Scope, awaited: Term | None = None) -> None:
        """Computes now all that depends neither on a loop yet to open nor on the term `awaited`."""
        waiting = {awaited}
        for term in walk(roots) if awaited else ():
            if not waiting.isdisjoint(term.operands):
                waiting.add(term)

        def is_ready(term: Term) -> bool:
            return term.free <= scope.known and term.kind not in ("store", "effect") and term not in waiting

        def is_open(term: Term) -> bool:
            return not is_ready(term) and term not in scope.values and term is not awaited

        self.values(list(filter(is_ready, walk(roots, is_open, eager_operands))), scope)

    def _compute(self, term: Term, scope: Scope) -> Value:
        match term.kind:
            case "literal":
                bits = self.builder.constant(term.detail, dtypes.unsigned_like(term.dtype))
                if term.dtype.kind == "i":
                    sign = 1 << 8 * term.dtype.itemsize - 1
                    return self.builder.constant((term.detail ^ sign) - sign, term.dtype)
                return conversion.from_memory(bits.bitcast(conversion.memory_type(term.dtype)), term.dtype)
            case "argument":
                return self._parameter(term.detail, term).convert(UINT32).bitcast(FLOAT32)
            case "integer":
                return self.integer(term.integers[0], scope)
            case "load":
                return self.read(self.buffer(term.detail), term.integers[0], term, scope)
            case "row_element":
                self.value(term.operands[0], scope)
                buffer = self._rows[term.operands[0].plain]
                return self.read(buffer, term.integers[0] * term.dtype.itemsize, term, scope)
            case "map" if term.detail == "seldom":
                return self._seldom(term, scope)
            case "map":
                operands = [scope.values[operand] for operand in term.operands]
                return arithmetic.compute(term.detail, operands, term.operands[-1].dtype, term.dtype)
            case "check":
                return self._check(term, scope)
            case "choose":
                return self._choose(term, scope)
            case "lookup":
                return self._lookup(term, scope)
            case "reduce":
                return self._reduce_if_needed(term, scope)
            case "segment":
                return self._segment(term, scope)
            case "row":
                return self._fill_row(term, scope)
        raise AssertionError(f"a {term.kind} term needs a schedule of its own")

    def read(self, buffer: Buffer, offset: Integer, term: Term, scope: Scope) -> Value:
        place, stored = self.strip(buffer, offset, scope), conversion.memory_type(term.dtype)
        value = place.load(stored) if isinstance(place, Strip) else self.builder.gather(buffer, place, stored)
        return conversion.from_memory(value, term.dtype)

    def _load_pairs(self, terms: Sequence[Term], scope: Scope) -> None:
        """Loads that fill each other's gaps, as the parts of complex numbers do, share whole vectors."""
        lanes = scope.lanes
        if lanes is None or self.machine.is_gpu:
            return
        loads = {
            (each.detail, each.dtype, each.integers[0]): each
            for each in terms
            if each.kind == "load"
            and each not in scope.values
            and abs(cost.spacing(each, lanes.variable)) == 2
        }
        for (storage, dtype, offset), first in loads.items():
            second = loads.get((storage, dtype, offset + dtype.itemsize))
            if second is not None and first not in scope.values:
                strip = self.strip(self.buffer(storage), offset, scope)
                if isinstance(strip, Strip) and (values := strip.load_pairs(conversion.memory_type(dtype))):
                    scope.values[first], scope.values[second] = (
                        conversion.from_memory(each, dtype) for each in values
                    )

    def store(self, scope: Scope, stores: Sequence[Term]) -> None:
        self.values([operand for each in stores for operand in each.operands], scope)
        for each in stores:
            value, *positions = (scope.values[operand] for operand in each.operands)
            for variable, position in zip(each.bound, positions, strict=True):
                scope = scope.having(variable, position)
            if each.kind == "store":
                self.write(self.buffer(each.detail), each.integers[0], value, scope)

    def _choose(self, term: Term, scope: Scope) -> Value:
        builder = self.builder
        condition = self.integer(term.integers[0], scope).differs(0)
        if condition.lanes > 1:
            return builder.select(condition, *(self.value(operand, scope) for operand in term.operands))
        result = builder.variable(
            builder.constant(0, conversion.register_type(term.dtype), scope.width(term))
        )
        with builder.when(condition):
            result.set(self.value(term.operands[0], scope.nested()))
        with builder.otherwise():
            result.set(self.value(term.operands[1], scope.nested()))
        return result.get()

    def _seldom(self, term: Term, scope: Scope) -> Value:
        builder, (condition, usual) = self.builder, self.values(term.operands[::2], scope)
        result = builder.variable(builder.coerce(usual, usual.dtype, scope.width(term)))
        with builder.when(builder.any(condition), rare=True):
            result.set(builder.select(condition, self.value(term.operands[1], scope.nested()), result.get()))
        return result.get()

    def _lookup(self, term: Term, scope: Scope) -> Value:
        builder, (variable,) = self.builder, term.bound
        if term.detail is None:
            index, entry = self.value(term.operands[0], scope), term.operands[1]
            if is_byte_table(term) and index.lanes > 1 and self.machine.lane_moves:
                return look_up_bytes(self.buffer(entry.detail), index).bitcast(term.dtype)
            return self.value(entry, scope.having(variable, index.convert(INT64)))
        given, size = self.value(term.operands[0], scope), self.integer(extent_of(variable), scope)
        index = builder.select(given < 0, given + size, given)
        outside = index.bitcast(UINT64) >= size.bitcast(UINT64)
        status, site = self.buffer(STATUS), self.parameter(term.detail)
        with builder.when(builder.any(outside), rare=True):
            reporting.report_lanes(
                status, site, self._live(outside, scope), lambda: [given], lambda value: [value]
            )
        return self.value(term.operands[1], scope.having(variable, builder.select(outside, 0, index)))

    def _live(self, mask: Value, scope: Scope) -> Value:
        """Without the idle lanes of a tail."""
        if mask.lanes == 1 or scope.lanes is None or scope.lanes.active is None:
            return mask
        return mask & self.builder.first_lanes(scope.lanes.active, mask.lanes, INT64)

    def _when_any(self, masks: Sequence[Value], scope: Scope) -> AbstractContextManager[None]:
        return self.builder.when(self.builder.any(self._live(reduce(Value.__or__, masks), scope)), rare=True)

    def _rereading(self, scope: Scope) -> Scope:
        """For a rare path. Loading again, behind a barrier, frees registers on the common one."""
        self.builder.barrier()
        return replace(scope, values={key: each for key, each in scope.values.items() if not _is_load(key)})

    def _untested(self, term: Term, scope: Scope) -> Value:
        return self.value(term.plain if _is_load(term) else term, scope)

    def _check(self, term: Term, scope: Scope) -> Value:
        checked, worst, *others = term.operands
        shown, covered = others[: len(term.detail.operand_types)], others[len(term.detail.operand_types) :]
        value, kinds = conversion.widen(scope.values[checked], term.dtype), term.detail.kinds
        status, site = self.buffer(STATUS), self.parameter(term.detail)
        self._rare_paths += 1
        with self.builder.when(reporting.is_suspect(value, kinds or NAN | INF), rare=True):
            inner = self._rereading(scope)
            for each in covered:
                self.value(each, inner)
            reporting.examine(
                status,
                site,
                kinds,
                value,
                lambda: self.value(worst, inner),
                lambda wrong: self._live(wrong, scope),
                lambda: [
                    self.integer(term.integers[0], inner),
                    *(self._untested(each, inner) for each in shown),
                ],
            )
        return scope.values[checked]

    def _replay(self, run: replay.Run, scope: Scope) -> None:
        made = run.replay(self.argument_number)
        values = [self._untested(each, scope) for each in made.given]
        lanes, key = max(each.lanes for each in values), made.table.tobytes()
        active = scope.lanes.active if scope.lanes and lanes > 1 else None
        if key not in self._tables:
            self._tables[key] = self.builder.table(made.table)
        with self._when_any(self._faults(made, values), scope) if run.is_tolerant else nullcontext():
            replay.run(made, self._tables[key], self.buffer(STATUS), values, lanes, active)

    def _faults(self, made: replay.Replay, given: Sequence[Value]) -> list[Value]:
        """For each check, the lanes that it would report. This is far quicker than the interpreter."""
        scope, masks = Scope(values=dict(zip(made.given, given, strict=True))), []
        for term, needed in made.steps:
            operands = [scope.values[each] for each in needed]
            if term.kind == "check":
                value = conversion.widen(operands[1], term.dtype)
                masks.append(reporting.is_made(value, operands[2], term.detail.kinds))
            else:
                scope.values.update(zip(term.operands, operands, strict=True))
                scope.values[term] = self._compute(term, scope)
        return masks

    def _fill_row(self, row: Term, scope: Scope) -> Value:
        (variable,), size = row.bound, row.dtype.itemsize
        extent = extent_of(variable)
        # The stack has room for one copy, though a row may be filled both with its checks and without.
        if row.plain not in self._rows:
            capacity = extent if isinstance(extent, int) else row.detail
            self._rows[row.plain] = self.builder.scratch(size * capacity)
        buffer = self._rows[row.plain]
        self.vector_loop(
            replace(scope, lanes=None),
            variable,
            row.operands,
            lambda inner, roots: self.write(buffer, variable * size, self.value(roots[0], inner), inner),
        )
        return self.builder.constant(True, BOOL)

    def _reduce_if_needed(self, term: Term, scope: Scope) -> Value:
        builder, gate = self.builder, gate_of(term)
        if gate is None:
            return self._reduce(term, scope)
        self.hoist(term.operands, scope)
        result = builder.variable(builder.constant(0, term.dtype, scope.width(term)))
        with builder.when(builder.any(self._live(self.value(gate, scope), scope))):
            result.set(self._reduce(term, scope.nested()))
        return result.get()

    def _reduce_in_order(self, term: Term, scope: Scope) -> Value:
        """Each lane has a reduction of its own."""
        steps = product(map(extent_of, term.bound))
        total = Accumulator(self.builder, term.detail, term.dtype, scope.width(term), steps)
        with self.scalar_loops(scope, term.bound, term.operands) as inner:
            total.take(self.value(term.operands[0], inner))
        return total.result()

    def _reduce(self, term: Term, scope: Scope) -> Value:
        if scope.width(term) > 1:
            return self._reduce_in_order(term, scope)
        builder, identity = self.builder, identity_of(term.detail, term.dtype)
        variable = cost.best_variable(term.operands, term.bound, self.machine)
        others = [each for each in term.bound if each != variable]
        parts = segments(term.operands, variable, scope.known.union(others))
        longest = max((part.roots for part in parts), key=lambda roots: len(cost.varying(roots, variable)))
        wide, narrow = self.widths(longest, variable)
        is_long = typical(extent_of(variable)) >= 2 * wide
        sought = sought_by(term) if is_long and len(parts) == 1 else None
        if sought is not None:
            wide = narrow
        # Besides its wide steps, each row leaves a few for the narrower accumulators.
        rows = product(map(extent_of, others))
        steps = {1: rows, narrow: rows * (wide // narrow), wide: rows * (extent_of(variable) // wide)}
        totals = {
            lanes: Accumulator(builder, term.detail, term.dtype, lanes, count, min(lanes, narrow))
            for lanes, count in steps.items()
        }
        used: set[int] = set()

        def accumulate(inner: Scope, roots: Sequence[Term]) -> None:
            value = self.padded(roots[0], inner, identity)
            totals[value.lanes].take(value)
            used.add(value.lanes)

        with self.scalar_loops(replace(scope, lanes=None), others, term.operands) as outer:
            span = None if sought is None else self._search(sought, variable, outer)
            self.vector_loop(outer, variable, term.operands, accumulate, (wide, narrow), span, bool(span))
        combine = totals[wide].combine
        folded, *rest = (totals[lanes].result() for lanes in sorted(used or {1}, reverse=True))
        for part in rest:
            folded = combine(builder.fold(folded, combine, part.lanes), part)
        return builder.fold(folded, combine)

    def _search(self, sought: Sought, variable: Symbol, scope: Scope) -> tuple[Value, Value]:
        """The span of the first vector along `variable` that has a hit, else of the last few."""
        builder, (condition, extreme) = self.builder, sought
        block, lanes = self.widths([condition], variable)
        self.hoist([condition], scope)
        start = builder.variable(self.parameter(extent_of(variable) - 1) & -block)
        stop = builder.variable(start.get() + block)
        with builder.loop(0, start.get(), block) as first:
            masks = self.vectors(condition, scope.spreading(Lanes(variable, first, lanes)), block // lanes)
            with self._when_any(masks, scope):
                for number, mask in reversed(list(enumerate(masks))):
                    start.set(builder.select(builder.any(mask), first + number * lanes, start.get()))
                stop.set(start.get() + lanes)
                builder.leave_loop()
        if extreme is not None:
            # A NaN gave no hit, and may lie anywhere.
            value = self.value(extreme, scope)
            start.set(builder.select(value.differs(value), 0, start.get()))
        return start.get(), stop.get()

    def _segment(self, term: Term, scope: Scope) -> Value:
        builder, dtype, (variable,), body = self.builder, term.dtype, term.bound, term.operands[0]
        identity, lanes = identity_of(term.detail, dtype), scope.lanes
        if lanes is not None and lanes.variable in term.free:
            # Only a check's rare path has lanes here. They may be different rows, so each goes alone.
            result = builder.variable(builder.constant(identity, dtype, lanes.count))
            others = sorted(scope.known - {lanes.variable}, key=key_of)
            outer = Scope().having_all(others, [scope.values[each] for each in others])
            with builder.loop(0, lanes.count if lanes.active is None else lanes.active) as lane:
                value = self.value(term, outer.having(lanes.variable, lanes.first + lane))
                result.set(builder.insert(result.get(), lane, value))
            return result.get()
        scope = replace(scope, lanes=None)
        self.hoist([body], scope)
        start, stop = (self.value(each, scope).convert(INT64) for each in term.operands[1:])
        count = self.machine.vector_bytes // 4
        total = Accumulator(builder, term.detail, dtype, count, extent_of(variable))
        with builder.loop(start, stop, count) as first:
            inner = scope.spreading(Lanes(variable, first, count, builder.lesser(stop - first, count)))
            total.take(self.padded(body, inner, identity))
        return builder.fold(total.result(), total.combine)

    # Loops

    def whole_then_partial(self, variable: Symbol, count: int, body: Callable[[Lanes], None]) -> None:
        """Calls `body` for the whole vectors along `variable`, then for the rest."""
        builder, extent = self.builder, self.parameter(extent_of(variable))
        middle = extent & -count
        with builder.loop(0, middle, count) as first:
            body(Lanes(variable, first, count))
        if extent_of(variable) % count != 0:
            with builder.when(middle < extent):
                body(Lanes(variable, middle, count, extent - middle))

    @contextmanager
    def scalar_loops(
        self, scope: Scope, variables: Sequence[Symbol], roots: Sequence[Term]
    ) -> Iterator[Scope]:
        self.hoist(roots, scope)
        if not variables:
            yield scope
            return
        with (
            self.builder.loop(0, self.integer(extent_of(variables[0]), scope)) as counter,
            self.scalar_loops(scope.having(variables[0], counter), variables[1:], roots) as inner,
        ):
            yield inner

    def widths(self, roots: Sequence[Term], variable: Symbol) -> tuple[int, int]:
        """The lanes of a loop's main part, and of its tail."""
        if cost.only_looks_up(roots, variable):
            return 1, 1
        lanes = cost.lane_count(roots, variable, self.machine)
        return lanes * cost.interleaving(roots, variable, lanes), lanes

    def vector_loop(
        self,
        scope: Scope,
        variable: Symbol,
        roots: Sequence[Term],
        body: Body,
        widths: tuple[int, int] | None = None,
        span: tuple[Value, Value] | None = None,
        is_ragged: bool = False,
    ) -> None:
        """Calls `body` for vectors that cover `variable`, or the part of it within `span`.

        Unless it `is_ragged`, the span's ends are multiples of SPAN_MULTIPLE, or beyond the variable's end.
        """
        builder = self.builder
        self.hoist(roots, scope)
        parts = segments(roots, variable, scope.known)
        for segment in parts:
            starts = [self.argument(bound, scope) for bound in segment.starts]
            stops = [self.argument(bound, scope) for bound in segment.stops]
            if span is not None:
                starts, stops = [*starts, span[0]], [*stops, span[1]]
            start, stop = reduce(builder.greater, starts), reduce(builder.lesser, stops)
            # The offsets of a segment are in range only if it has an element.
            with builder.when(start < stop):
                outer = scope.nested()
                self.hoist(segment.roots, outer)
                length = segment.fixed_length()
                if (length is not None and length <= 2) or (len(parts) > 1 and segment.is_thin()):
                    with builder.loop(start, stop) as counter:
                        body(outer.having(variable, counter), segment.roots)
                    continue
                wide, narrow = widths or self.widths(segment.roots, variable)
                # Cut at multiples of a width, a span leaves a tail only where the whole would.
                fixed = length if span is None or (segment.starts == (0,) and not is_ragged) else None
                origin = start
                if length is None or length >= wide:
                    middle = start + ((stop - start) & -wide)
                    with builder.loop(start, middle, wide) as first:
                        body(outer.spreading(Lanes(variable, first, wide)), segment.roots)
                    start = middle
                if fixed is not None and fixed % wide == 0 and (span is None or SPAN_MULTIPLE % wide == 0):
                    continue
                if wide > 1:
                    rest = Lanes(variable, start, narrow)
                    if fixed is not None and fixed % narrow == 0:
                        self._whole_vectors(outer, rest, stop, segment.roots, body)
                    else:
                        self._tail(outer, rest, wide > narrow, origin, stop, segment.roots, body)

    def _whole_vectors(
        self, scope: Scope, lanes: Lanes, stop: Value, roots: Sequence[Term], body: Body
    ) -> None:
        with self.builder.loop(lanes.first, stop, lanes.count) as first:
            body(scope.spreading(replace(lanes, first=first)), roots)

    def _tail(
        self,
        scope: Scope,
        lanes: Lanes,
        has_whole: bool,
        origin: Value,
        stop: Value,
        roots: Sequence[Term],
        body: Body,
    ) -> None:
        """From `lanes` up to `stop`, for a loop from `origin`. `has_whole` tells if whole vectors remain."""
        builder, variable, count, start = self.builder, lanes.variable, lanes.count, lanes.first
        is_scalar = cost.has_scalar_tail(roots, variable, self.machine)
        if cost.only_copies(roots):
            # A copy may take an element twice, so its last vector moves back to be whole.
            fills_one = stop - origin >= count
            with builder.when(fills_one), builder.loop(start, stop, count) as first:
                body(scope.spreading(replace(lanes, first=builder.lesser(first, stop - count))), roots)
            start = builder.select(fills_one, stop, start)
        elif is_scalar and has_whole:
            start = start + ((stop - start) & -count)
            self._whole_vectors(scope, lanes, start, roots, body)
        with builder.loop(start, stop, 1 if is_scalar else count) as first:
            active = builder.lesser(stop - first, count)
            body(scope.spreading(Lanes(variable, first, 1 if is_scalar else count, active)), roots)
