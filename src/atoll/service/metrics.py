"""The service's state for Prometheus. Clients appear only as counts, since they come and go without end."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from atoll.devices.service.reports import ModelReport, ServiceReport
from atoll.errors import DeviceError, InputError
from atoll.service.meters import BUCKETS, OUTCOMES
from atoll.service.status import Observer

_MODEL = ("endpoint", "model")
Samples = Sequence[tuple[Sequence[str], float]]


@contextmanager
def serving(address: str, observer: Observer) -> Iterator[str]:
    """Answer at HOST:PORT, and give the URL."""
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) >= 1 << 16:
        raise InputError(f"--metrics takes HOST:PORT, such as 127.0.0.1:9464, not {address!r}")
    registry = CollectorRegistry()
    registry.register(_ServiceCollector(observer))
    ProcessCollector("atoll", registry=registry)
    try:
        server, _ = start_http_server(int(port), host.strip("[]"), registry)
    except OSError as error:
        raise DeviceError(f"cannot serve metrics on {address}: {error.strerror or error}") from None
    # Or a connection that says nothing would keep its thread and its descriptor for ever.
    server.RequestHandlerClass.timeout = 10  # type: ignore[attr-defined]
    server.handle_error = lambda *_: None  # type: ignore[method-assign]
    try:
        yield f"http://{host}:{server.server_port}/metrics"
    finally:
        server.shutdown()
        server.server_close()


class _ServiceCollector(Collector):
    def __init__(self, observer: Observer) -> None:
        self._observer = observer

    def collect(self) -> Iterator[Metric]:
        report = self._observer.report()
        yield from _of_service(report)
        yield from _of_models(report["models"])
        requests = CounterMetricFamily("atoll_requests", "By how they ended.", labels=[*_MODEL, "outcome"])
        times = HistogramMetricFamily("atoll_request_seconds", "From arrival to answer.", labels=_MODEL)
        for endpoint, meter, _ in self._observer.meters():
            for outcome in OUTCOMES:
                requests.add_metric([endpoint, meter.name, outcome], meter.outcomes[outcome])
            buckets = list(zip(map(floatToGoString, BUCKETS), accumulate(meter.buckets), strict=True))
            times.add_metric([endpoint, meter.name], buckets, meter.seconds)
        yield from (requests, times)


def _family(name: str, meaning: str, labels: Sequence[str], samples: Samples) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"atoll_{name}", meaning, labels=labels)
    for values, value in samples:
        family.add_metric(values, value)
    return family


def _of_service(report: ServiceReport) -> Iterator[Metric]:
    memory, queues = report["memory"], report["queues"]
    yield _family("info", "The release.", ["version"], [([report["version"]], 1)])
    yield _family("uptime_seconds", "Since the service started.", [], [([], report["uptime_seconds"])])
    yield _family("memory_resident_bytes", "All of the process.", [], [([], memory["resident_bytes"])])
    yield _family("memory_used_bytes", "For models and requests.", [], [([], memory["used_bytes"])])
    yield _family("memory_limit_bytes", "As --max-memory.", [], [([], memory["limit_bytes"])])
    devices = [([each["name"]], each["models"]) for each in report["devices"]]
    yield _family("device_models", "Loaded models that use a device.", ["device"], devices)
    running = [([each["priority"]], each["running"]) for each in queues]
    waiting = [([each["priority"]], each["waiting"]) for each in queues]
    yield _family("queue_running", "Requests that are running.", ["priority"], running)
    yield _family("queue_waiting", "Requests that wait or are paused.", ["priority"], waiting)
    connections = {
        name: [each["connections"] for each in report["clients"] if each["endpoint"] == name]
        for name in report["endpoints"]
    }
    for name, total in (("clients", len), ("connections", sum)):
        samples = [([endpoint], total(counts)) for endpoint, counts in connections.items()]
        yield _family(name, f"The {name} of an endpoint.", ["endpoint"], samples)


def _of_models(models: Sequence[ModelReport]) -> Iterator[Metric]:
    def family(name: str, meaning: str, value: Callable[[ModelReport], float]) -> Metric:
        return _family(name, meaning, _MODEL, [([m["endpoint"], m["name"]], value(m)) for m in models])

    yield family("model_loaded", "Nets of this name.", lambda model: model["loaded"])
    yield family("model_memory_bytes", "Weights and idle workspaces.", lambda model: model["memory_bytes"])
    yield family("model_on_fallback", "1 while the CPU stands in.", lambda model: model["on_fallback"])
    yield family("fallbacks_total", "Requests that the CPU stood in for.", lambda model: model["fallbacks"])
    yield family("missed_deadlines_total", "Requests that ran out of time.", lambda model: model["missed"])
