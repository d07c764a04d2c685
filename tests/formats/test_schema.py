"""atoll's schema against the bindings that LiteRT generates from its own."""

import re

import pytest

from atoll.formats.tflite.schema import BUILTINS, OPTIONS, SCHEMA

generated = pytest.importorskip("ai_edge_litert.schema_py_generated")

SAMPLES = {"bool": True, "byte": -3, "ubyte": 200, "ushort": 60000, "int": -7, "uint": 2**31, "float": 0.5}
SAMPLES |= {"long": -(2**40), "ulong": 2**63, "string": "text", "bytes": b"\x01\xff"}


def members(name):
    return {key: value for key, value in vars(getattr(generated, name)).items() if not key.startswith("_")}


def sample(kind, default=None):
    """A value of this kind that is not the default."""
    if kind in SCHEMA.enums:
        return next((member for member in reversed(SCHEMA.enums[kind]) if member != default), default)
    if kind in SCHEMA.unions:
        member = max(SCHEMA.unions[kind].items())[1]
        return member, sample(member)
    if kind in SCHEMA.tables:
        return {field.name: sample(field.kind, field.default) for field in SCHEMA.fields(kind)}
    return [sample(kind[1:-1])] if kind[0] == "[" else not default if kind == "bool" else SAMPLES[kind]


def theirs(kind, value):
    """One of the bindings' objects, in atoll's form."""
    if value is None:
        return None
    if kind in SCHEMA.enums:
        return SCHEMA.enums[kind][value]
    if kind in SCHEMA.unions:
        member = type(value).__name__.removesuffix("T")
        return member, theirs(member, value)
    if kind in SCHEMA.tables:
        attribute = {
            field: re.sub("_(.)", lambda m: m[1].upper(), field.name) for field in SCHEMA.fields(kind)
        }
        return {field.name: theirs(field.kind, getattr(value, name)) for field, name in attribute.items()}
    if kind[0] == "[":
        return [theirs(kind[1:-1], item) for item in value]
    return value.decode() if kind == "string" else bytes(value) if kind == "bytes" else value


@pytest.mark.parametrize("table", SCHEMA.tables)
def test_fields_have_their_slots_types_and_defaults(table):
    defaults = {field.name: field.default for field in SCHEMA.fields(table)}
    for record in (sample(table), defaults):
        parsed = getattr(generated, table + "T").InitFromPackedBuf(SCHEMA.encode(record, table, b"TEST"))
        assert theirs(table, parsed) == record


def test_codes_match():
    for name, ours in {**SCHEMA.enums, "BuiltinOperator": BUILTINS}.items():
        assert {member: code for code, member in enumerate(ours)}.items() <= members(name).items()
    for name, ours in SCHEMA.unions.items():
        assert {member: tag for tag, member in ours.items()}.items() <= members(name).items()
    assert OPTIONS.keys() <= set(BUILTINS)
