"""FlatBuffers to plain dicts and back, steered by a schema, with every offset and length checked.

Generated bindings check nothing and take a chain of calls for each field, so they suit neither hostile
files nor a compile that is counted in milliseconds.
"""

from __future__ import annotations

import struct
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from atoll.errors import ModelError

if TYPE_CHECKING:
    from flatbuffers import Builder

Value = Any  # What a field holds is settled by a schema, which is data.
Record = dict[str, Value]
NO_MEMBER: tuple[str, Record] = ("", {})
# Keys that no field can have. The first gives the slots that a table fills though its schema has nothing
# there, and the second the tag of a union's member that the schema leaves out.
UNKNOWN_SLOTS, UNKNOWN_TAG = "?slots", "?tag"
_Layout = tuple[Record, list[tuple[str, str, int, int]]]

_SCALARS = {
    "bool": "?", "byte": "b", "ubyte": "B", "ushort": "H", "int": "i", "uint": "I", "long": "q", "ulong": "Q",
    "float": "f",
}  # fmt: skip
_UNPACK = {kind: struct.Struct("<" + code).unpack_from for kind, code in _SCALARS.items()}
_INT, _UINT, _USHORT = _UNPACK["int"], _UNPACK["uint"], _UNPACK["ushort"]
ALIGNMENT = 16  # Of byte vectors, as the .tflite schema asks for its buffers.
OUTSIDE = "the file is cut short or damaged: it refers to data past its end; copy or download it again"


def unknown(what: str) -> ModelError:
    """The refusal of something in a file that might change its meaning."""
    return ModelError(
        f"{what}, which atoll does not know and which may change the answer; "
        "upgrade atoll, or export the model without it"
    )


class TableField(NamedTuple):
    slot: int
    name: str
    kind: str
    default: float | str | None


class Schema:
    """Tables, each written as its fields in order: `name:kind`, `name:kind=default`, or `-` to skip one.

    A kind is a scalar, `string`, `bytes`, an enum, a table, a union, or `[kind]` for a vector. An enum is
    read as its member's name, and is one byte unless it is listed in `wide`. A union takes two slots, and is
    read as (table name, record), with no name if the schema leaves the member out. A table that is listed in
    `closed` is refused if it has more fields than are written here.
    """

    def __init__(
        self,
        tables: Mapping[str, str],
        enums: Mapping[str, Sequence[str]],
        unions: Mapping[str, Mapping[int, str]],
        wide: Collection[str] = (),
        closed: Collection[str] = (),
    ) -> None:
        self.tables, self.enums, self.unions, self.closed = tables, enums, unions, closed
        self.stored = {enum: "uint" if enum in wide else "ubyte" for enum in enums}
        self.fields = cache(self._parse)

    def slots(self, table: str) -> int:
        """How many slots the table has, those that are skipped included."""
        return len(self.tables.get(table, "").split()) + sum(
            f.kind in self.unions for f in self.fields(table)
        )

    def _parse(self, table: str) -> list[TableField]:
        fields, slot = [], 0
        for word in self.tables.get(table, "").split():
            if word != "-":
                name, kind, written = word.replace("=", ":").split(":", 2) + [""] * ("=" not in word)
                default: float | str | None = None
                if kind in _SCALARS:
                    default = {"bool": bool, "float": float}.get(kind, int)(int(written or 0))
                elif kind in self.enums:
                    default = written or self.enums[kind][0]
                slot += kind in self.unions
                fields.append(TableField(slot, name, kind, default))
            slot += 1
        return fields

    def decode(self, data: memoryview, table: str) -> Record:
        """The root table. Absent scalars take their defaults, and other absent fields are None."""
        try:
            return _Decoder(self, data).table(_UINT(data, 0)[0], table)
        except struct.error:
            raise ModelError(OUTSIDE) from None

    def holds(self, kind: str, value: Value) -> bool:
        """Whether a field of this kind, which is not a table, can have this value."""
        if kind in self.enums:
            return isinstance(value, str) and value in self.enums[kind]
        if kind in ("string", "bytes"):
            return isinstance(value, str if kind == "string" else bytes)
        if kind == "bool":
            return value in (False, True)
        try:
            values = value if kind[0] == "[" else [value]
            struct.pack(f"<{len(values)}{_SCALARS[kind.strip('[]')]}", *values)
        except (struct.error, TypeError, OverflowError):
            return False
        return True

    def encode(self, record: Record, table: str, identifier: bytes, expected_size: int = 0) -> bytes:
        import flatbuffers

        builder = flatbuffers.Builder(expected_size + expected_size // 8 + 1024)
        builder.Finish(self._encode_table(builder, record, table), identifier)
        return bytes(memoryview(builder.Bytes)[builder.Head() :])

    def _encode_table(self, builder: Builder, record: Record, table: str) -> int:
        slots = []
        for slot, name, kind, default in self.fields(table):
            value = record.get(name)
            if value is None or (default is not None and value == default):
                continue
            if kind in self.unions:
                member, value = value
                if not member:
                    continue
                tag = next(tag for tag, known in self.unions[kind].items() if known == member)
                slots.append((slot - 1, "ubyte", tag))
                kind = member
            if kind in self.enums:
                slots.append((slot, self.stored[kind], self.enums[kind].index(value)))
            elif kind in _SCALARS:
                slots.append((slot, kind, value))
            else:
                slots.append((slot, "offset", self._encode_object(builder, value, kind)))
        builder.StartObject(slots[-1][0] + 1 if slots else 0)
        for slot, kind, value in slots:
            if kind == "offset":
                builder.PrependUOffsetTRelative(value)
            else:
                packed = struct.pack("<" + _SCALARS[kind], value)
                builder.Prep(len(packed), 0)
                _place(builder, packed)
            builder.Slot(slot)
        return builder.EndObject()

    def _encode_object(self, builder: Builder, value: Value, kind: str) -> int:
        if kind == "string":
            return builder.CreateString(value)
        if kind == "bytes":
            builder.StartVector(1, len(value), ALIGNMENT)
            _place(builder, value)
        elif kind[0] != "[":
            return self._encode_table(builder, value, kind)
        elif code := _SCALARS.get(kind[1:-1]):
            builder.StartVector(struct.calcsize(code), len(value), struct.calcsize(code))
            _place(builder, struct.pack(f"<{len(value)}{code}", *value))
        else:
            offsets = [self._encode_object(builder, item, kind[1:-1]) for item in value]
            builder.StartVector(4, len(offsets), 4)
            for offset in reversed(offsets):
                builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()


def _place(builder: Builder, data: bytes | memoryview) -> None:
    """Prepend bytes for which the builder has already made room."""
    builder.head -= len(data)
    builder.Bytes[builder.head : builder.head + len(data)] = data


class _Decoder:
    def __init__(self, schema: Schema, data: memoryview) -> None:
        self.schema, self.data = schema, data
        self.layouts: dict[tuple[int, str], _Layout] = {}
        # Many offsets may point at one object, so a small file could describe an enormous tree. Each
        # visit is charged what the object takes in a file, which bounds the work by the file's size.
        self.budget = 4 * len(data) + (1 << 20)

    def charge(self, size: int) -> None:
        self.budget -= size
        if self.budget < 0:
            raise ModelError("the file is damaged: it describes far more data than it holds")

    def layout(self, vtable: int, table: str) -> _Layout:
        """The defaults, and each field present: its name, kind, offset and the offset of the slot before."""
        if vtable < 0:
            raise ModelError(OUTSIDE)
        fields = self.schema.fields(table)
        count = max(_USHORT(self.data, vtable)[0] - 4, 0) // 2
        self.charge(2 * count)
        offsets = struct.unpack_from(f"<{count}H", self.data, vtable + 4)
        defaults: Record = {field.name: field.default for field in fields}
        if further := [slot for slot in range(self.schema.slots(table), count) if offsets[slot]]:
            if table in self.schema.closed:
                raise unknown(f"the file has field {further[0]} of the table {table}")
            defaults[UNKNOWN_SLOTS] = further
        present = [
            (name, kind, offsets[slot], offsets[slot - 1])
            for slot, name, kind, _ in fields
            if slot < count and offsets[slot]
        ]
        layout = self.layouts[vtable, table] = (defaults, present)
        return layout

    def table(self, position: int, table: str) -> Record:
        data, schema = self.data, self.schema
        vtable = position - _INT(data, position)[0]
        defaults, present = self.layouts.get((vtable, table)) or self.layout(vtable, table)
        self.charge(8 + 4 * len(present))
        record = defaults.copy()
        for name, kind, offset, previous in present:
            at = position + offset
            if kind in _UNPACK:
                record[name] = _UNPACK[kind](data, at)[0]
            elif kind in schema.enums:
                members, number = schema.enums[kind], _UNPACK[schema.stored[kind]](data, at)[0]
                if number >= len(members):
                    raise unknown(f"the file has the {kind} {number} as {table}.{name}")
                record[name] = members[number]
            elif kind not in schema.unions:
                record[name] = self.object(at + _UINT(data, at)[0], kind)
            elif previous and (tag := _UNPACK["ubyte"](data, position + previous)[0]):
                member = schema.unions[kind].get(tag, "")
                fields = self.table(at + _UINT(data, at)[0], member)
                record[name] = (member, fields if member else {**fields, UNKNOWN_TAG: tag})
        return record

    def object(self, position: int, kind: str) -> Value:
        if kind in self.schema.tables:
            return self.table(position, kind)
        data, start = self.data, position + 4
        count = _UINT(data, position)[0]
        code = _SCALARS.get(kind[1:-1], "I") if kind[0] == "[" else "B"
        size = count * struct.calcsize(code)
        if start + size > len(data):
            raise ModelError(OUTSIDE)
        if kind == "bytes":
            self.charge(4)
            return data[start : start + size]
        self.charge(size)
        if kind == "string":
            return str(data[start : start + size], "utf-8", "replace")
        values = struct.unpack_from(f"<{count}{code}", data, start)
        if kind[1:-1] in _SCALARS:
            return values
        return [self.object(start + 4 * i + offset, kind[1:-1]) for i, offset in enumerate(values)]
