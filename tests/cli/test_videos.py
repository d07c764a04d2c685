"""`atoll run` on video files, pipes and streams."""

import io
import json
import os
import re
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
from PIL import Image

import atoll
from atoll.tasks import videos
from tests.cli.models import DIGITS, TWO, saved
from tests.service.clients import until

QUICK = "--device", "reference", "--format", "jsonl"


def brightness():
    """Class 0 scores the image's brightness, and class 1 nothing."""
    b = atoll.Builder()
    image = b.dequantize(b.input("x", (1, 8, 8, 3), "uint8", scale=1 / 255, zero_point=0))
    return [saved(b, b.multiply(b.mean(image, (0, 1, 2, 3)), np.float32([[1, 0]]))), "--task", "classify"]


def film(kind, levels=range(0, 250, 10), rotation=0, **options):
    """Ten flat frames a second."""
    with av.open(file := io.BytesIO(), "w", format=kind, options=options) as container:
        stream = container.add_stream("h264", 10, {"preset": "ultrafast", "qp": "1"}, width=64, height=48)
        if rotation:
            stream.set_display_rotation(rotation)
        for level in levels:
            pixels = np.full((48, 64, 3), level, np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


def seen(records):
    return [(each["start"], round(each["classes"][0]["score"] * 25.5)) for each in records]


@pytest.mark.parametrize(
    ("suffix", "kind"), [("mp4", "mp4"), ("mkv", "matroska"), ("ts", "mpegts"), ("h264", "h264")]
)
def test_every_frame_has_its_time(atoll_command, suffix, kind):
    Path(f"a.{suffix}").write_bytes(film(kind))
    outcome = atoll_command("run", *brightness(), f"a.{suffix}", *QUICK)
    assert (outcome.code, seen(outcome.records)) == (0, [(n / 10, n) for n in range(25)])


def test_fps_duration_and_a_drawn_video(atoll_command, refused):
    Path("a.mp4").write_bytes(film("mp4"))
    for _ in range(2):  # A drawing may replace an earlier one.
        outcome = atoll_command(
            "run", *brightness(), "a.mp4", *QUICK, "--fps", 2, "--duration", 2, "--draw", "b.mp4"
        )
        assert seen(outcome.records) == [(0, 0), (0.5, 5), (1, 10), (1.5, 15)]
    with av.open("b.mp4") as drawn:
        frames = [(frame.time, frame.to_ndarray(format="rgb24")) for frame in drawn.decode()]
    assert [(start, round(pixels[-1, -1, 0] / 10)) for start, pixels in frames] == seen(outcome.records)
    assert all(np.ptp(pixels[1, 1]) > 50 for _, pixels in frames)  # A caption's colour.
    assert "not one of atoll's drawings" in refused("run", *brightness(), "b.mp4", *QUICK, "--draw", "a.mp4")
    assert "as .mp4" in refused("run", *brightness(), "a.mp4", *QUICK, "--draw", "b.png")


def test_a_phones_video_is_turned_upright(tmp_path):
    (tmp_path / "a.mp4").write_bytes(film("mp4", [0], rotation=90))
    with open(tmp_path / "a.mp4", "rb") as file:
        assert [each.frame.shape for each in videos.from_file(file)] == [(64, 48, 3)]


def test_a_video_that_is_cut_short_gives_what_there_is_and_fails(atoll_command):
    whole = film("matroska", list(range(250)))
    Path("a.mkv").write_bytes(whole[: len(whole) // 2])
    Path("b.mp4").write_text("#EXTM3U\n#EXTINF:1,\na.mkv\n")
    outcome = atoll_command("run", *brightness(), "a.mkv", "b.mp4", *QUICK, "--fps", 1)
    assert outcome.code == 1 and 3 < len(outcome.records) < 20
    assert "a.mkv: stopped at" in outcome.err and "b.mp4: cannot read the video" in outcome.err


def test_standard_input(atoll_command, monkeypatch):
    reading, writing = os.pipe()
    os.write(writing, film("matroska", [0, 100]))
    os.close(writing)
    with open(reading) as pipe:
        monkeypatch.setattr(sys, "stdin", pipe)
        assert seen(atoll_command("run", *brightness(), "-", *QUICK).records) == [(0, 0), (0.1, 10)]


def test_avif(atoll_command):
    Image.open(TWO).convert("RGB").save("a.avif", quality=90)
    assert atoll_command("run", DIGITS, "a.avif").out.split()[1] == "two"


def test_events_and_probabilities(atoll_command):
    b = atoll.Builder()
    model = saved(b, b.multiply(b.mean(b.input("x", (1, 100)), 1, keep_dims=True), np.float32([[20, -20]])))
    soundfile.write("a.wav", np.repeat([0.5, 0.5, -0.5], 100), 100)
    outcome = atoll_command(
        "run", model, "a.wav", "--sample-rate", 100, "--activation", "sigmoid", "--events", *QUICK
    )
    found = [
        (r["start"], r["end"], *((c["index"], round(c["score"], 3)) for c in r["classes"]))
        for r in outcome.records
    ]
    assert found == [(0, 2, (0, 1)), (2, 3, (1, 1))]


@pytest.fixture
def camera():
    """Serves Motion JPEG on loopback. A connection ends after 30 frames, and all later ones are brighter."""

    def jpeg(level):
        Image.new("RGB", (64, 48), (level,) * 3).save(file := io.BytesIO(), "JPEG")
        head = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {file.tell()}\r\n\r\n"
        return head.encode() + file.getvalue() + b"\r\n"

    def serve():
        levels = range(50, 80)
        while not ended.is_set():
            with suppress(OSError), server.accept()[0] as peer:
                peer.recv(4096)
                peer.sendall(
                    b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace;boundary=frame\r\n\r\n"
                )
                peer.sendall(b"".join(map(jpeg, levels)))
            levels = [200] * 30

    ended = threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve, daemon=True).start()
        yield f"http://user:secret@127.0.0.1:{server.getsockname()[1]}/live?token=secret"
        ended.set()
        server.shutdown(socket.SHUT_RDWR)


def test_a_camera_drops_stale_frames_and_is_reconnected(camera, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    said = []
    with closing(videos.from_address(camera, None, said.append)) as frames:
        next(frames)
        until(lambda: len(said) > 1)  # A model so slow that the rest of the first connection goes by.
        levels = [int(next(frames).frame.to_ndarray(format="rgb24")[0, 0, 0]) for _ in range(2)]
    assert levels[0] > 75 and levels[1] > 190
    assert "connecting again" in said[0] and "connected again" in said[1] and "secret" not in str(said)


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_stopping_a_camera_keeps_its_results(camera, ending, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "*")
    command = [
        sys.executable,
        "-m",
        "atoll",
        "run",
        *brightness(),
        camera,
        *QUICK,
        "-o",
        "r.jsonl",
        "--draw",
        "d.mkv",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        first = process.stdout.readline()
        process.send_signal(ending)
        printed, errors = first + process.stdout.read(), process.stderr.read()
    assert (process.returncode, Path("r.jsonl").read_text()) == (0, printed)
    assert json.loads(first)["file"].startswith("http://127.0.0.1") and "secret" not in printed + errors
    with av.open("d.mkv") as drawn:
        assert len(list(drawn.decode())) == len(printed.splitlines())


def serve_rtsp(server, level, ended):
    """As a camera does over TCP: H.264, with one unit in each packet of RTP. It closes after each film."""
    sdp = "v=0\r\ns=door\r\nt=0 0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:1\r\n"
    answers = {
        "DESCRIBE": f"Content-Type: application/sdp\r\nContent-Length: {len(sdp)}\r\n\r\n{sdp}",
        "SETUP": "Session: 1\r\nTransport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n\r\n",
    }
    while not ended.is_set():
        units = [unit.rstrip(b"\0") for unit in film("h264", [level()] * 80).split(b"\0\0\1")[1:]]
        with suppress(OSError), server.accept()[0] as peer:
            while request := peer.recv(4096).decode():
                method, number = request.split()[0], re.search(r"CSeq: \d+", request)[0]
                peer.sendall(
                    f"RTSP/1.0 200 OK\r\n{number}\r\n".encode() + answers.get(method, "\r\n").encode()
                )
                if method == "PLAY":
                    break
            for number, unit in enumerate(units):
                peer.sendall(
                    struct.pack(">cxHBBHII", b"$", 12 + len(unit), 0x80, 96, number, 9000 * number, 1) + unit
                )
                time.sleep(0.01)


@pytest.mark.slow
def test_rtsp(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    said, levels, ended = [], set(), threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as server:
        arguments = server, lambda: 150 if levels else 50, ended
        threading.Thread(target=serve_rtsp, args=arguments, daemon=True).start()
        address = f"rtsp://127.0.0.1:{server.getsockname()[1]}/door"
        with closing(videos.from_address(address, None, said.append)) as frames:
            while 15 not in levels:
                levels.add(round(next(frames).frame.to_ndarray(format="rgb24").mean() / 10))
        ended.set()
        server.shutdown(socket.SHUT_RDWR)
    assert levels == {5, 15} and "connected again" in said[1]


def test_a_camera_that_never_answered_is_an_error(refused, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        message = refused(
            "run", *brightness(), f"rtsp://user:secret@127.0.0.1:{unused.getsockname()[1]}/a", *QUICK
        )
    assert "Connection refused" in message and "secret" not in message
