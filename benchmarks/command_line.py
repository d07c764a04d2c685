"""The whole `atoll run` process, on one image, a large folder and a long recording.

Run as `python -m benchmarks.command_line [images|sound]`. Each job is also done at a tenth of its size, to
show that time grows with the job and memory does not.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile
from PIL import Image

from atoll.system.processor import processor_name, usable_cores
from tests.corpus import ROOT

IMAGES, MINUTES, RATE = 2000, 60, 44100


def measure(title: str, *arguments: object) -> None:
    command = [sys.executable, "-m", "atoll", *map(str, arguments)]
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"failed: {' '.join(command)}")
    if title:
        print(f"{title:<44} {time.perf_counter() - started:6.2f} s {usage.ru_maxrss / 1024:6.0f} MiB")


def images(folder: Path) -> None:
    model, photo = ROOT / "models" / "mobilenet_v2_224_int8.tflite", folder / "photo.jpg"
    with Image.open(ROOT / "inputs" / "cat.bmp") as image:
        image.resize((640, 480)).save(photo, quality=90)
    for title in ("", "one 640x480 JPEG, warm cache"):
        measure(title, "run", model, photo)
    for count in (IMAGES // 10, IMAGES):
        (album := folder / str(count)).mkdir()
        for number in range(count):
            os.link(photo, album / f"{number}.jpg")
        measure(f"{count} of them, to CSV", "run", model, album, "-o", folder / "out.csv")


def sound(folder: Path) -> None:
    model, word = ROOT / "models" / "yamnet_int8.tflite", ROOT / "inputs" / "yes_1000ms.wav"
    measure("", "run", model, word)
    second = np.random.default_rng(0).integers(-3000, 3000, (RATE, 2), np.int16)
    for minutes in (MINUTES // 10, MINUTES):
        with soundfile.SoundFile(recording := folder / "long.wav", "w", RATE, 2) as file:
            for _ in range(60 * minutes):
                file.write(second)
        measure(
            f"{minutes} minutes of 44.1 kHz stereo, to CSV", "run", model, recording, "-o", folder / "out.csv"
        )


if __name__ == "__main__":
    print(f"{processor_name()}, {usable_cores()} cores")
    for job in (images, sound):
        if sys.argv[1:] in ([], [job.__name__]):
            with tempfile.TemporaryDirectory() as scratch:
                job(Path(scratch))
