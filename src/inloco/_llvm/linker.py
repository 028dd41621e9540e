"""Links one relocatable ELF object, for x86-64 or AArch64, into an image."""

import struct
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from inloco._artifact.image import KERNEL_ENTRY, Image

# A kernel's table of the distance to each of its routines, which `joined` fills.
ROUTINES = "routines"
_SYMBOL_TABLE, _RELOCATIONS = 2, 4
_IS_WRITTEN, _IS_LOADED = 1, 2
_X86_64, _AARCH64 = 62, 183
# A cache line, so that the speed of a loop does not depend on the images before it.
_LEAST_ALIGNMENT = 64
_PAGE_BITS = 12


class _Field(NamedTuple):
    """The bits of a 32-bit word that a relocation fills."""

    # The "distance" to the symbol, that in "pages", or the symbol's "offset" within its page.
    value: str
    # The low bits that the value leaves out, which must be zero.
    scale: int
    # Each part's first bit and length, from the value's lowest part up.
    parts: tuple[tuple[int, int], ...]


_WORD = _Field("distance", 0, ((0, 32),))
_BRANCH = _Field("distance", 2, ((0, 26),))
_FIELDS = {
    (_X86_64, 2): _WORD,  # PC32
    (_X86_64, 4): _WORD,  # PLT32
    (_AARCH64, 261): _WORD,  # PREL32
    (_AARCH64, 275): _Field("pages", 0, ((29, 2), (5, 19))),  # ADR_PREL_PG_HI21
    (_AARCH64, 277): _Field("offset", 0, ((10, 12),)),  # ADD_ABS_LO12_NC
    (_AARCH64, 282): _BRANCH,  # JUMP26
    (_AARCH64, 283): _BRANCH,  # CALL26
    # LDST8_ABS_LO12_NC to LDST128_ABS_LO12_NC
    **{
        (_AARCH64, kind): _Field("offset", scale, ((10, 12),))
        for scale, kind in enumerate((278, 284, 285, 286, 299))
    },
}


class LinkError(Exception):
    """The object is not self-contained and position-independent. That is a fault of the code generator."""


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    # For a symbol table, the section of its names.
    link: int
    # For relocations, the section that they change.
    info: int
    alignment: int
    entry_size: int


class _Object:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.architecture, start, count, names = struct.unpack_from("<18xH20xQ12xHH", data)
        self.sections = list(map(_Section._make, struct.iter_unpack("<2I4Q2I2Q", data[start:][: 64 * count])))
        self.section_names = self.sections[names]

    def contents(self, section: _Section) -> bytes:
        return self.data[section.offset : section.offset + section.size]

    def string(self, table: _Section, offset: int) -> str:
        start = table.offset + offset
        return self.data[start : self.data.index(0, start)].decode()

    def symbols(self) -> Iterator[tuple[str, int, int]]:
        """The name of each, its section's number and its offset there."""
        (table,) = (each for each in self.sections if each.kind == _SYMBOL_TABLE)
        for name, section, offset in struct.iter_unpack("<I2xHQ8x", self.contents(table)):
            yield self.string(self.sections[table.link], name), section, offset


def link(data: bytes, exports: Sequence[str]) -> Image:
    source = _Object(data)
    code, starts, alignment = bytearray(), {}, _LEAST_ALIGNMENT
    for number, section in enumerate(source.sections):
        name = source.string(source.section_names, section.name)
        if not section.flags & _IS_LOADED or name == ".eh_frame":
            continue
        if section.flags & _IS_WRITTEN and section.size:
            raise LinkError(f"the code has writable data, in {name}")
        alignment = max(alignment, section.alignment)
        code += bytes(-len(code) % max(section.alignment, 1))
        starts[number] = len(code)
        code += source.contents(section)
    names, places = [], []
    for name, number, offset in source.symbols():
        names.append(name)
        places.append(starts[number] + offset if number in starts else None)

    def place_of(symbol: int) -> int:
        if (place := places[symbol]) is None:
            raise LinkError(f"the code refers to {names[symbol]}, which it does not define")
        return place

    for section in source.sections:
        if section.kind == _RELOCATIONS and section.info in starts:
            for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", source.contents(section)):
                target = place_of(symbol) + addend
                if (field := _FIELDS.get((source.architecture, kind))) is None:
                    raise LinkError(f"the code refers to {names[symbol]} by unknown relocation {kind}")
                if field.value != "distance":
                    alignment = max(alignment, 1 << _PAGE_BITS)
                _relocate(code, starts[section.info] + offset, target, field)
    if missing := [name for name in exports if name not in names]:
        raise LinkError(f"the code does not define {', '.join(missing)}")
    if alignment > 1 << _PAGE_BITS:
        raise LinkError(f"the code needs an alignment of {alignment} bytes, more than a page's")
    return Image(bytes(code), {name: place_of(names.index(name)) for name in exports}, alignment)


@lru_cache(maxsize=256)
def joined(kernel: Image, *routines: Image) -> Image:
    """The kernel followed by its routines. Launches that share those share the result."""
    code, start = bytearray(kernel.code), kernel.entries[ROUTINES]
    for number, routine in enumerate(routines):
        code += bytes(-len(code) % routine.alignment)
        struct.pack_into("<i", code, start + 4 * number, len(code) + routine.entries[KERNEL_ENTRY] - start)
        code += routine.code
    return Image(bytes(code), kernel.entries, max(each.alignment for each in (kernel, *routines)))


def _relocate(code: bytearray, place: int, target: int, field: _Field) -> None:
    if field.value == "pages":
        value = (target >> _PAGE_BITS) - (place >> _PAGE_BITS)
    else:
        value = target - place if field.value == "distance" else target % (1 << _PAGE_BITS)
    value, lost = divmod(value, 1 << field.scale)
    width = sum(length for _, length in field.parts)
    if lost or (field.value != "offset" and not -1 <= value >> (width - 1) <= 0):
        raise LinkError(f"the instruction at {place} cannot refer to {target}")
    (word,) = struct.unpack_from("<I", code, place)
    for first, length in field.parts:
        mask = (1 << length) - 1
        word = word & ~(mask << first) | (value & mask) << first
        value >>= length
    struct.pack_into("<I", code, place, word)
