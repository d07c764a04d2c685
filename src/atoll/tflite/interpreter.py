"""LiteRT's `Interpreter`: the same calls, results and types of exception."""

from __future__ import annotations

import enum
import os
from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np

from atoll.errors import Error
from atoll.tflite.delegates import Delegate, load_delegate, settings_for
from atoll.tflite.model import SharedModel
from atoll.tflite.subgraph import Details, Subgraph


class OpResolverType(enum.Enum):
    """LiteRT's sets of kernels. atoll has one arithmetic, so it runs all of them alike."""

    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


experimental = SimpleNamespace(OpResolverType=OpResolverType, load_delegate=load_delegate)


class Interpreter(Subgraph):
    """Runs a .tflite model.

    It is the model's first subgraph, and does not just hold it, since a further call to each of `set_tensor`,
    `invoke` and `get_tensor` would make the smallest models slower than on LiteRT.
    """

    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        model_content: bytes | None = None,
        experimental_delegates: Sequence[Delegate] | None = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: OpResolverType = OpResolverType.AUTO,
        experimental_preserve_all_tensors: bool = False,
        *further_flags: bool,
        **named_flags: bool,
    ) -> None:
        """Any tensor can always be read, and the other `experimental_*` flags change nothing."""
        for name in named_flags:
            if not name.startswith("experimental_"):
                raise TypeError(f"Interpreter() got an unexpected keyword argument {name!r}")
        if not isinstance(experimental_op_resolver_type, OpResolverType):
            raise ValueError(f"{experimental_op_resolver_type!r} is not an OpResolverType")
        if num_threads is not None and (not isinstance(num_threads, int) or num_threads < 1):
            raise ValueError(f"num_threads must be an int from 1 up, not {num_threads!r}")
        if bool(model_path) == bool(model_content):
            raise ValueError("give either model_path or model_content")
        origin = os.fsdecode(model_path) if model_path else memoryview(model_content or b"")
        try:
            model = SharedModel(origin, settings_for(experimental_delegates or (), num_threads))
        except OSError as error:
            raise ValueError(f"Could not open {origin!r}: {error.strerror}") from None
        except Error as error:
            raise ValueError(str(error)) from error
        super().__init__(model, 0)
        self._others = [Subgraph(model, number) for number in range(1, len(model.subgraphs))]

    def get_input_details(self) -> list[Details]:
        return list(map(self._details, self._inputs))

    def get_output_details(self) -> list[Details]:
        return list(map(self._details, self._outputs))

    def get_tensor_details(self, subgraph_index: int = 0) -> list[Details]:
        subgraph = self._subgraph(subgraph_index)
        return list(map(subgraph._details, range(subgraph._count)))

    def num_subgraphs(self) -> int:
        return 1 + len(self._others)

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {
            key: {side: list(names) for side, names in entry.items()}
            for key, entry in self._get_full_signature_list().items()
        }

    def get_signature_runner(self, signature_key: str | None = None) -> SignatureRunner:
        """A callable for one signature, which need not be named if it is the only one."""
        keys = list(self._model.signatures)
        return SignatureRunner(self, keys[0] if signature_key is None and len(keys) == 1 else signature_key)

    # LiteRT keeps the next three private, but clients call them.

    def _get_full_signature_list(self) -> dict[str, dict[str, dict[str, int]]]:
        return {
            key: {"inputs": dict(entry["inputs"]), "outputs": dict(entry["outputs"])}
            for key, entry in self._model.signatures.items()
        }

    def _get_tensor_details(self, tensor_index: int, subgraph_index: int = 0) -> Details:
        return self._subgraph(subgraph_index)._details(int(tensor_index))

    def _get_ops_details(self) -> list[Details]:
        return [
            {
                "index": index,
                "op_name": node.operator,
                "inputs": np.array([-1 if t is None else t.index for t in node.inputs], np.int32),
                "outputs": np.array([tensor.index for tensor in node.outputs], np.int32),
                "operand_types": [tensor.dtype.type for tensor in node.operands],
                "result_types": [tensor.dtype.type for tensor in node.outputs],
            }
            for index, node in enumerate(self._model.graph.nodes)
        ]


class SignatureRunner:
    """Runs one signature on arrays by name, whatever their shapes. It shares its interpreter's tensors."""

    def __init__(self, interpreter: Interpreter | None = None, signature_key: str | None = None) -> None:
        if interpreter is None:
            raise ValueError("a signature runner needs an interpreter")
        signatures = interpreter._model.signatures
        if signature_key is None or signature_key not in signatures:
            raise ValueError(f"the signature_key must be one of {list(signatures)}, not {signature_key!r}")
        entry = signatures[signature_key]
        self._subgraph = interpreter._subgraph(entry["subgraph"])
        self._inputs: dict[str, int] = entry["inputs"]
        self._outputs: dict[str, int] = entry["outputs"]

    def __call__(self, /, **inputs: np.ndarray) -> dict[str, np.ndarray]:
        subgraph, indices = self._subgraph, self._inputs
        if inputs.keys() != indices.keys():
            raise ValueError(f"the signature takes the inputs {list(indices)}, but got {list(inputs)}")
        for name, value in inputs.items():
            subgraph.resize_tensor_input(indices[name], value.shape)
        subgraph.allocate_tensors()
        for name, value in inputs.items():
            subgraph.set_tensor(indices[name], value)
        subgraph.invoke()
        return {name: subgraph.get_tensor(index) for name, index in self._outputs.items()}

    def get_input_details(self) -> dict[str, Details]:
        return {name: self._subgraph._details(index) for name, index in self._inputs.items()}

    def get_output_details(self) -> dict[str, Details]:
        return {name: self._subgraph._details(index) for name, index in self._outputs.items()}
