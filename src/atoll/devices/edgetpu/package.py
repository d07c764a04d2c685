"""A compiled model's executables, with every offset in them checked against the buffer that it is for."""

from __future__ import annotations

from typing import NamedTuple

from atoll.devices.edgetpu.layers import InputLayer, OutputLayer
from atoll.devices.edgetpu.schema import SCHEMA, require
from atoll.formats.flatbuffer import Record

RUNTIME_VERSION = 14  # The newest of libedgetpu's, whose packages this driver reads.
MAX_BYTES = 1 << 30  # Of all the buffers of one executable.
MAX_BUFFERS = 1 << 14
PAGE = 4096

# Kinds of buffer. The first four are the package's own numbers.
OUTPUT, INPUT, PARAMETERS, SCRATCH, CHUNK = range(5)
STAND_ALONE, CACHING, EXECUTION_ONLY = range(3)


class ChipBuffer(NamedTuple):
    kind: int
    name: str = ""  # Of the layer.
    number: int = 0  # The element of the batch, or which chunk of instructions.


class Relocation(NamedTuple):
    """32 bits of an instruction that take half of a buffer's address."""

    bit: int
    buffer: ChipBuffer
    high: bool


class Transfer(NamedTuple):
    buffer: ChipBuffer
    offset: int
    size: int
    to_host: bool


class ChipExecutable:
    """Instructions, and all that the host must know to feed them."""

    def __init__(self, record: Record) -> None:
        self.batch: int = record["batch_size"]
        self.token: int = record["token"]  # Executables with one token keep their parameters side by side.
        self.cycles: int = max(record["cycles"], 0)
        self.parameters: memoryview = record["parameters"] or memoryview(b"")
        self.chunks: list[memoryview] = [chunk["bits"] for chunk in record["chunks"] or ()]
        require(self.chunks and all(self.chunks), "it has no instructions")
        inputs, outputs = record["inputs"] or (), record["outputs"] or ()
        require(self.batch > 0, f"its batch size is {self.batch}")
        require(record["scratch_size"] >= 0, "its scratch size is negative")
        count = self.batch * max(len(inputs) + len(outputs), 1) + len(self.chunks)
        require(count <= MAX_BUFFERS, f"it passes the limit of {MAX_BUFFERS:,} buffers")

        self.sizes = {ChipBuffer(CHUNK, "", i): len(chunk) for i, chunk in enumerate(self.chunks)}
        self.sizes |= {
            ChipBuffer(PARAMETERS): len(self.parameters),
            ChipBuffer(SCRATCH): record["scratch_size"],
        }
        for kind, layers in ((INPUT, inputs), (OUTPUT, outputs)):
            for layer in layers:
                require(ChipBuffer(kind, layer["name"] or "") not in self.sizes, "two layers have one name")
                for element in range(self.batch):
                    self.sizes[ChipBuffer(kind, layer["name"] or "", element)] = (
                        layer["size"] * layer["count"]
                    )
        total = sum(map(abs, self.sizes.values()))
        require(total <= MAX_BYTES, f"its buffers pass the limit of {MAX_BYTES:,} bytes")
        self.inputs = [InputLayer(layer) for layer in inputs]
        self.outputs = [OutputLayer(layer) for layer in outputs]

        self.links = [self._links(chunk) for chunk in record["chunks"]]
        hints = record["hints"] or {"hints": None, "complete": False}
        self.complete: bool = hints["complete"]  # If not, the chip must be asked for the other transfers.
        self.hints = self._hints(hints["hints"] or [])  # None is a fence.
        self.traffic = sum(hint.size for hint in self.hints if hint)

    def _buffer(self, meta: Record | None) -> ChipBuffer:
        require(meta and meta["kind"] < CHUNK, "it refers to an unknown kind of buffer")
        assert meta
        if meta["kind"] in (PARAMETERS, SCRATCH):
            return ChipBuffer(meta["kind"])
        buffer = ChipBuffer(meta["kind"], meta["name"] or "", meta["batch"])
        require(buffer in self.sizes, f"it refers to {buffer.name[:80]!r}, which is none of its layers")
        return buffer

    def _links(self, chunk: Record) -> list[Relocation]:
        links = []
        for field in chunk["fields"] or ():
            buffer = self._buffer(field["meta"])
            require(
                0 <= field["bit"] <= 8 * len(chunk["bits"]) - 32, "an address lies outside its instructions"
            )
            require(field["meta"]["high"] < 2, "an address has more than two halves")
            if self.sizes[buffer]:
                links.append(Relocation(field["bit"], buffer, bool(field["meta"]["high"])))
        return links

    def _hints(self, records: list[Record]) -> list[Transfer | None]:
        if not records:
            self.complete = False
            records = [{"hint": ("ChunkHint", {"index": i})} for i in range(len(self.chunks))]
        hints: list[Transfer | None] = []
        for record in records:
            require(record["hint"] and record["hint"][0], "it has a hint of an unknown kind")
            kind, hint = record["hint"]
            if kind == "FenceHint":
                hints.append(None)
            elif kind == "ChunkHint":
                buffer = ChipBuffer(CHUNK, "", hint["index"])
                require(buffer in self.sizes, "a hint names instructions that it does not have")
                hints.append(Transfer(buffer, 0, self.sizes[buffer], False))
            elif kind == "DataHint":
                buffer, offset, size = self._buffer(hint["meta"]), hint["offset"], hint["size"]
                require(0 <= offset <= offset + size <= self.sizes[buffer], "a hint lies outside its buffer")
                to_host = bool(record["to_host"]) if buffer.kind == SCRATCH else buffer.kind == OUTPUT
                hints.append(Transfer(buffer, offset, size, to_host))
        require(any(hint and hint.buffer.kind == CHUNK for hint in hints), "no hint sends its instructions")
        return hints


class ChipPackage:
    """One loaded package. A chip remembers whose parameters it holds by this object's identity."""

    def __init__(self, data: memoryview) -> None:
        record = SCHEMA.decode(data, "Package")
        version = record["min_runtime_version"]
        require(version <= RUNTIME_VERSION, f"it needs runtime {version}, and this is {RUNTIME_VERSION}")
        require(record["virtual_chip_id"] != -1, "it is made for several chips at once")
        nested = record["executables"] and SCHEMA.decode(record["executables"], "MultiExecutable")
        serialized = nested["executables"] if nested else None
        require(serialized and len(serialized) <= 3, "it needs from one to three executables")
        records = [SCHEMA.decode(executable, "Executable") for executable in serialized or ()]
        by_type = {record["type"]: record for record in records}
        require(len(by_type) == len(records), "two of its executables are of one type")
        require(max(by_type) <= EXECUTION_ONLY, "an executable is of an unknown type")

        self.caching: ChipExecutable | None = None  # It leaves the parameters on the chip for `main`.
        if len(records) == 2:
            require(STAND_ALONE not in by_type, "its two executables do not belong together")
            self.caching, self.main = (
                ChipExecutable(by_type[CACHING]),
                ChipExecutable(by_type[EXECUTION_ONLY]),
            )
            require(self.caching.token, "it caches parameters without a token")
        else:
            self.main = ChipExecutable(by_type.get(STAND_ALONE, records[0]))
        self.complete = self.main.complete and (self.caching is None or self.caching.complete)
