"""`atoll status`."""

from typing import TYPE_CHECKING, Annotated, cast

from typer import Option

from atoll.cli.terminal import duration, say, size, table
from atoll.errors import DeadlineError, DeviceError

if TYPE_CHECKING:
    from atoll.devices.service.reports import ModelReport, ServiceReport


def status(
    endpoint: Annotated[
        str | None, Option(help="The service's. The default is the one that clients would find.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    timeout: Annotated[float, Option(min=0, max=3600, help="Seconds to wait for an answer.")] = 5,
) -> None:
    """Show what the running service is doing. The exit status is 1 if none answers."""
    import json

    from atoll.devices.protocol import Deadline
    from atoll.devices.service import connection, endpoints, messages

    endpoint = endpoints.resolve(endpoint)
    try:
        reply, _ = connection.exchange(endpoint, messages.STATUS, None, Deadline(timeout), patience=0)
    except DeadlineError:
        raise DeviceError(f"the service at {endpoint} did not answer within {timeout:g} s") from None
    if as_json:
        print(json.dumps(reply, indent=2))
    else:
        _show(cast("ServiceReport", reply))


def _show(report: "ServiceReport") -> None:
    from datetime import timedelta

    memory, uptime = report["memory"], timedelta(seconds=round(report["uptime_seconds"]))
    say(f"atoll {report['version']}, process {report['pid']}, up for {uptime}")
    for name, endpoint in report["endpoints"].items():
        say(f"{name}: {endpoint}")
    used, limit = size(memory["used_bytes"]), size(memory["limit_bytes"])
    say(f"memory: {size(memory['resident_bytes'])} in all; {used} of {limit} for models and requests")
    say()
    table(("device", "models"), [(d["name"], d["models"]) for d in report["devices"]], right=("models",))
    say()
    queues = [(each["priority"], each["running"], each["waiting"]) for each in report["queues"]]
    table(("queue", "running", "waiting"), queues, right=("running", "waiting"))
    say()
    _show_models(report["models"])
    say()
    clients = [
        (c["name"], c["pid"] or "", c["endpoint"], c["connections"], c["requests"], size(c["memory_bytes"]))
        for c in report["clients"]
    ]
    headings = ("client", "process", "endpoint", "connections", "requests", "memory")
    table(headings, clients, right=headings[3:])


def _show_models(models: "list[ModelReport]") -> None:
    from atoll.devices.service.reports import PERCENTILES

    rows = [
        (
            model["name"],
            model["endpoint"],
            "fallback" if model["on_fallback"] else ", ".join(model["devices"]) or "not loaded",
            size(model["memory_bytes"]),
            f"{model['rate']:.1f}/s",
            *("-" if seconds is None else duration(seconds) for seconds in model["latency_seconds"].values()),
            *(model["answered"], model["missed"], model["cancelled"], model["failed"], model["fallbacks"]),
        )
        for model in models
    ]
    numbers = ("memory", "rate", *(f"p{rank}" for rank in PERCENTILES))
    numbers += ("answered", "missed", "cancelled", "failed", "fallbacks")
    table(("model", "endpoint", "on", *numbers), rows, right=numbers)
