"""A package's code is run wherever the interface's version is the same, so the two must change together."""

import hashlib

from atoll.devices.cpu.running import interface


def constants(owner):
    for name, value in sorted(vars(owner).items()):
        if isinstance(value, type) and value.__module__ == interface.__name__:
            yield name, list(getattr(value, "__annotations__", ())), list(constants(value))
        elif name.isupper():
            yield name, value


def test_the_version_rises_with_each_change():
    digest = hashlib.sha256(repr(list(constants(interface))).encode()).hexdigest()[:16]
    assert (interface.VERSION, digest) == (5, "459047b640eed325"), (
        "raise interface.VERSION, then record both here"
    )
