"""From an ELF object to a flat image of machine code, which needs no outside symbol.

An image runs at any address that is a multiple of `ALIGNMENT`, so images can simply be laid end to end.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

import numpy as np

ALIGNMENT = 64
_ALLOCATED, _SYMBOLS, _RELOCATIONS = 2, 2, 4  # ELF's SHF_ALLOC, SHT_SYMTAB and SHT_RELA.
_SECTION = np.dtype("u4,u4,u8,u8,u8,u8,u4,u4,u8,u8")
_SYMBOL = np.dtype("u4,u1,u1,u2,u8,u8")
_RELOCATION = np.dtype("u8,u4,u4,i8")
_LOW_BITS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}  # R_AARCH64_*_ABS_LO12_NC, and their scales.
_ADR_REACH = 1 << 20


class Image(NamedTuple):
    code: np.ndarray  # A whole number of `ALIGNMENT` bytes.
    symbols: dict[str, int]


def link(elf: bytes) -> Image:
    image = bytearray()
    (table,), (count,) = struct.unpack_from("<Q", elf, 0x28), struct.unpack_from("<H", elf, 0x3C)
    sections = np.frombuffer(elf, _SECTION, count, table).tolist()
    contents = [elf[section[4] : section[4] + section[5]] for section in sections]
    places = {}
    for number, (_, _, flags, _, _, _, _, _, alignment, _) in enumerate(sections):
        if flags & _ALLOCATED:
            assert alignment <= ALIGNMENT, "generated code needs a stricter alignment than images have"
            places[number] = len(image)
            image += contents[number] + bytes(-len(contents[number]) % ALIGNMENT)

    [listing] = (number for number, section in enumerate(sections) if section[1] == _SYMBOLS)
    text = contents[sections[listing][6]]
    symbols = [
        (text[name : text.index(0, name)].decode(), places[section] + value if section in places else None)
        for name, _, _, section, value, _ in np.frombuffer(contents[listing], _SYMBOL).tolist()
    ]
    for section, content in zip(sections, contents, strict=True):
        if section[1] == _RELOCATIONS and section[7] in places:
            for offset, kind, symbol, addend in np.frombuffer(content, _RELOCATION).tolist():
                name, address = symbols[symbol]
                assert address is not None, f"generated code calls {name}, which lies outside it"
                _relocate(image, kind, places[section[7]] + offset, address + addend)
    placed = {name: address for name, address in symbols if address is not None}
    return Image(np.frombuffer(bytes(image), np.uint8), placed)


def _relocate(image: bytearray, kind: int, place: int, address: int) -> None:
    (word,) = struct.unpack_from("<I", image, place)
    if kind in (2, 4):  # R_X86_64_PC32 and PLT32
        word = address - place
    elif kind in (282, 283):  # R_AARCH64_JUMP26 and CALL26
        word |= (address - place) >> 2 & 0x3FFFFFF
    elif kind == 275:  # R_AARCH64_ADR_PREL_PG_HI21
        # ADRP finds a 4 KB page, to which the next instruction adds the address's low bits. That would tie
        # the image to a page boundary. With its top bit cleared it is ADR, which counts in bytes.
        distance = (address & ~0xFFF) - place
        assert -_ADR_REACH <= distance < _ADR_REACH, "a kernel is too large to reach its constants"
        word = word & 0x7FFFFFFF | (distance & 3) << 29 | (distance >> 2 & 0x7FFFF) << 5
    else:
        word |= (address & 0xFFF) >> _LOW_BITS[kind] << 10
    struct.pack_into("<I", image, place, word & 0xFFFFFFFF)
