"""How long Frigate waits, and what the service does about it."""

import numpy as np
import pytest

from tests.service.camera import Camera
from tests.service.clients import until
from tests.service.test_frigate import frame, ssd, ssd_rows

# While a file of that name lies in the service's folder, runs or compiles are slow, and frames never end.
HINDERED = """
import os, time
from atoll.service import cameras, nets
def hindered(work, name, seconds):
    def slowly(*arguments):
        [request] = [each for each in arguments if hasattr(each, "attend")]
        end = time.monotonic() + (seconds if request.level else 600)
        while os.path.exists(name) and time.monotonic() < end:
            time.sleep(0.01)
            request.attend()
        return work(*arguments)
    return slowly
nets.run_stream = hindered(nets.run_stream, "slow-runs", 0.2)
nets.compile_net = hindered(nets.compile_net, "slow-compiles", 600)
cameras.LOAD_PATIENCE = float(os.environ.get("PATIENCE", 600))
"""


def test_a_slow_model_is_named_at_load_and_its_lost_frames_are_dropped_and_counted(start_service):
    service = start_service(prelude=HINDERED)
    (service.folder / "slow-runs").touch()
    camera = Camera(service.frigate, "slow", ssd(1))
    assert "set the detector's request_timeout_ms to" in service.log.read_text()
    for missed in range(1, 4):
        camera.abandon(frame(0), lambda: until(service.running))
        until(lambda missed=missed: service.counts("slow")["missed"] == missed)
    assert service.counts("slow")["answered"] == 0
    log = service.log.read_text()
    assert (log.count("gave up on a frame"), log.count("loaded 'slow'")) == (1, 1)
    (service.folder / "slow-runs").unlink()
    assert camera.detect(frame(255)) == ssd_rows(1, 1)
    camera.close()


@pytest.mark.slow
def test_frigate_is_answered_while_models_compile(start_service, tmp_path):
    (path := tmp_path / "own.tflite").write_bytes(ssd(9))
    prelude = f"{HINDERED}open('slow-compiles', 'w').close()"
    service = start_service("--model", path, prelude=prelude, PATIENCE="0.2")
    camera = Camera(service.frigate, "late", ssd(2), timeout=0.05)
    assert camera.status == {"model_saved": True, "model_loaded": True}
    assert [camera.detect(frame(0)) for _ in range(2)] == [None] * 2
    camera.close()
    # The compile outlasts the connection that asked for it.
    (service.folder / "slow-compiles").unlink()
    until(lambda: "loaded 'late'" in service.log.read_text())
    bare = Camera(service.frigate, None, None)
    assert np.isclose(bare.detect(frame(255))[0, 0], 9)
    bare.close()
    assert "Traceback" not in service.log.read_text()
