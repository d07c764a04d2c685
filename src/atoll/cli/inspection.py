"""`atoll inspect`."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from atoll.cli.options import DeviceOptions, ModelOptions, ModelPath, grouped
from atoll.cli.terminal import plural, say, size, table
from atoll.errors import DeviceError, Error

if TYPE_CHECKING:
    from atoll.compiler.ports import Port
    from atoll.graph import Graph, Model, Tensor
    from atoll.runtime.net import Net


@grouped
def inspect(
    path: ModelPath,
    *,
    nodes: Annotated[bool, Option("--nodes", help="Also list each node and the tensors it makes.")] = False,
    choice: ModelOptions,
    where: DeviceOptions,
) -> None:
    """Show a model's inputs, outputs, operators, memory and plan."""
    from atoll.cli.model import read_graph
    from atoll.runtime.compile import compile
    from atoll.store.source import Source

    model = read_graph(path)
    net, failure, source = None, None, None
    try:
        source = Source(path, where.cache, public_key=where.public_key)
        net = compile(source, **choice.keywords(), **where.keywords())
    except Error as error:  # What cannot run here is all the more worth a look.
        failure = error
    signature = model.signatures.get(choice.signature or "")
    graph = signature.graph if signature else model
    if source and source.notice:
        code = f"not used: {source.notice}"
    else:
        code = "used" if net and source and source.shipped else ""
    _show_file(path, model, code)
    _show_ports(net or graph)
    _show_operators(model, graph, nodes)
    _show_memory(model, net)
    if net:
        _show_plan(net)
        net.close()
    elif isinstance(failure, DeviceError):
        say(f"No plan on this machine: {failure}")
    elif failure:
        raise failure


def _show_file(path: Path, model: "Model", code: str) -> None:
    from atoll.cli.model import read_metadata
    from atoll.store.source import Source

    say(f"{path}: {size(path.stat().st_size)}")
    if label := Source(path, cache=False).label():
        signed, targets = "signed" if label.signed else "unsigned", ", ".join(label.targets) or "none"
        say(f"package: version {label.version}, {signed}; targets: {targets}")
    if code:
        say(f"its code is {code}")
    told = read_metadata(model)
    lines = {key: getattr(told, key) for key in ("name", "description", "version", "author", "license")}
    lines["signatures"] = ", ".join(model.signatures)
    for tensor in told.inputs[:1]:
        lines["scaling"] = tensor.mean and tensor.std and f"mean {list(tensor.mean)}, std {list(tensor.std)}"
        lines["sample rate"] = tensor.sample_rate and f"{tensor.sample_rate} Hz"
    lines["labels"] = told.label_file and f"{len(told.label_file.splitlines())} lines, in the model"
    for key, value in lines.items():
        if value:
            say(f"{key}: {value}")
    say()


def _show_ports(owner: "Net | Graph") -> None:
    def row(kind: str, port: "Port | Tensor") -> Sequence[str]:
        alias = getattr(port, "alias", None)
        name = f"{port.name} ({alias})" if alias and alias != port.name else port.name
        shape = "set by the data" if port.dynamic else str(list(port.shape))
        if -1 in (signature := port.signature or ()):
            shape += f" of {list(signature)}".replace("-1", "any")
        quantized = getattr(port, "quantized", port.scale)
        steps = f"scale {port.scale:.6g}, zero point {port.zero_point}" if quantized else ""
        return kind, name, shape, str(port.dtype), steps

    rows = [row("input", port) for port in owner.inputs] + [row("output", port) for port in owner.outputs]
    table(("", "name", "shape", "type", "quantization"), rows)
    say()


def _show_operators(model: "Model", graph: "Graph", each: bool) -> None:
    counts = Counter(node.operator for subgraph in model.subgraphs for node in subgraph.nodes)
    table(("operator", "nodes"), counts.most_common(), right=("nodes",))
    say(f"{plural(counts.total(), 'node')} in {plural(len(model.subgraphs), 'subgraph')}")
    say()
    if each:
        rows = [
            (number, node.operator, [t.index for t in node.operands], t.index, list(t.shape), t.dtype, t.name)
            for number, node in enumerate(graph.nodes)
            for t in node.outputs
        ]
        table(
            ("node", "operator", "reads", "tensor", "shape", "type", "name"), rows, right=("node", "tensor")
        )
        say()


def _show_memory(model: "Model", net: "Net | None") -> None:
    # Tensors may share a buffer, which then counts once.
    constants = {t.data.ctypes.data: t for g in model.subgraphs for t in g.tensors() if t.data is not None}
    rows = [("weights in the model", sum(tensor.nbytes for tensor in constants.values()))]
    if net:
        rows.append(("workspace for each run at a time", net.workspace_bytes))
        if state := net.stream().state:
            rows.append(("state for each stream", sum(value.nbytes for value in state.values())))
    table(("memory", "size"), [(name, size(nbytes)) for name, nbytes in rows], right=("size",))
    say()


def _show_plan(net: "Net") -> None:
    say("plan")
    for line in repr(net.plan).split("\n"):
        say(line)
