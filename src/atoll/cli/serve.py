"""`atoll serve`: own this machine's devices, and run other programs' models on them."""

import math
import os
import signal
import sys
import threading
from collections.abc import Callable, Collection
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from atoll.cli.options import AnchorsOption, ClassesOption, HeadOption, MeanOption, StdOption, scaling
from atoll.cli.terminal import explain, note
from atoll.errors import DeviceError

if TYPE_CHECKING:
    from atoll.service.listener import Listener
    from atoll.service.resources import Resources


def serve(
    endpoint: Annotated[
        str | None,
        typer.Option(help="Where to listen. The default is ATOLL_SERVICE, or else your own private socket."),
    ] = None,
    frigate: Annotated[
        str | None,
        typer.Option(metavar="ENDPOINT", help="Also be a Frigate detector, as on ipc:///tmp/zmq_detector."),
    ] = None,
    model: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="For a Frigate that sends no model.")
    ] = None,
    head: HeadOption = None,
    classes: ClassesOption = None,
    anchors: AnchorsOption = None,
    mean: MeanOption = None,
    std: StdOption = None,
    fallback: Annotated[
        list[Path] | None,
        typer.Option(exists=True, help="A Coral model's CPU twin, or a folder of them. May be repeated."),
    ] = None,
    device: Annotated[list[str] | None, typer.Option(help="Use only this device. May be repeated.")] = None,
    threads: Annotated[int | None, typer.Option(min=1, help="The most threads for one request.")] = None,
    mode: Annotated[str, typer.Option(help="The sockets' permissions: 660 admits your group too.")] = "600",
    max_model_size: Annotated[float, typer.Option(min=0, max=2000, help="Of an upload, in MB.")] = 256,
    max_memory: Annotated[
        float | None,
        typer.Option(
            min=1, help="For models and requests, in MB. The default suits the machine or container."
        ),
    ] = None,
    max_models: Annotated[int, typer.Option(min=1, help="Kept in memory, for each endpoint.")] = 32,
    metrics: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Serve Prometheus metrics there, at /metrics.")
    ] = None,
) -> None:
    """Share the devices and the scheduler between programs, Frigate among them."""
    import logging

    from atoll.compiler.candidates import Candidates
    from atoll.compiler.fallback import VARIABLE
    from atoll.devices.service import endpoints
    from atoll.service.cameras import FrigateHandler
    from atoll.service.frigate import FrigateDefaults
    from atoll.service.listener import Handler, Listener
    from atoll.service.native import NativeHandler
    from atoll.service.resources import Resources
    from atoll.service.settings import ServiceSettings, default_memory
    from atoll.service.status import Observer
    from atoll.store.source import Source
    from atoll.system import host
    from atoll.tasks.settings import anchor_sizes

    if len(mode) not in (3, 4) or mode.strip("01234567") or not mode.isdecimal():
        raise typer.BadParameter("write three octal digits, such as 660", param_hint="--mode")
    if model and not frigate:
        raise typer.BadParameter("it is for Frigate, so give --frigate too", param_hint="--model")
    Candidates(device or None)  # A wrong name is an error now, and not for each client.
    if fallback:
        named = [*map(str, fallback), os.environ.get(VARIABLE, "")]
        os.environ[VARIABLE] = os.pathsep.join(named)
    # The journal adds the time by itself.
    logging.basicConfig(format="%(message)s" if "JOURNAL_STREAM" in os.environ else "%(asctime)s %(message)s")
    logging.getLogger("atoll.service").setLevel(logging.INFO)
    # While one thread compiles, the others would wait 5 ms for the interpreter after each use of a socket.
    sys.setswitchinterval(0.0002)
    host.take_short_turns()
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    settings = ServiceSettings(device or None, threads, round(max_model_size * 1e6), max_models)
    resources = Resources(settings, round(max_memory * 1e6) if max_memory else default_memory())
    observer = Observer(resources)
    with ExitStack() as stack:

        def listen(name: str, address: str, handler: Handler) -> None:
            listener = Listener(address, handler, resources.inbox, int(mode, 8))
            observer.listeners[handler.name] = stack.enter_context(closing(listener))
            note(f"{name}: listening on {listener.endpoint}")
            if not endpoints.socket_file(address):
                note(f"warning: whoever can reach {listener.endpoint} can use the service")

        try:
            if metrics:
                from atoll.service.metrics import serving

                note(f"metrics: at {stack.enter_context(serving(metrics, observer))}")
            preparation = None
            if frigate:
                defaults = FrigateDefaults(
                    scaling(mean, std), head.value if head else None, classes, anchor_sizes(anchors)
                )
                cameras = FrigateHandler(resources, Source(model) if model else None, defaults)
                listen("Frigate", endpoints.resolve(frigate, own=True), cameras)
                preparation = partial(cameras.load_default, model.name) if model else None
            try:
                address = endpoints.resolve(endpoint, own=True)
                listen("atoll", address, NativeHandler(resources, observer.report))
            except (DeviceError, OSError) as error:
                if endpoint or not frigate:
                    raise
                note(f"warning: serving only Frigate, because {explain(error)}")
            _supervise(resources, observer.listeners.values(), preparation)
        except KeyboardInterrupt:
            pass


def _supervise(
    resources: "Resources", listeners: "Collection[Listener]", preparation: Callable[[], None] | None
) -> None:
    """Tidy up and tell systemd that all is well, until the preparation or a listener fails."""
    from atoll.system import systemd

    failures: list[Exception] = []
    failed = threading.Event()

    def prepare(work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            failures.append(error)
            failed.set()

    if preparation:
        threading.Thread(target=prepare, args=[preparation], name="atoll-model", daemon=True).start()
    patience = systemd.watchdog_seconds()
    systemd.notify("READY=1")
    try:
        while not failed.wait(min(1, patience / 4)):
            resources.sweep()  # This takes the locks that every request takes, so it hangs if they do.
            if not all(listener.is_alive() for listener in listeners):
                raise DeviceError("the service can no longer take connections; see its log")
            if patience < math.inf:
                systemd.notify("WATCHDOG=1")
        raise failures[0]
    finally:
        systemd.notify("STOPPING=1")
