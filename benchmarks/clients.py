"""Real programs, unchanged, on atoll and on ONNX Runtime: `python -m benchmarks.clients [CLIENT ...]`.

`make models` installs them and gathers their models. Each has a process of its own on each runtime, and the
two take turns. A start is the time to the end of the first piece of work, with a warm cache unless it is the
first. Work is the median of the later ones, and "speed" is the median of the rounds' ratios.
"""

from __future__ import annotations

import argparse
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[1]
RATE = 22050  # Of Piper's voice.
SENTENCE = "The front door is locked and the kitchen lights are off."
PHRASES = [SENTENCE, "Hey Jarvis.", "Good morning to you."]
QUESTION = "A dog plays outside."
DOCUMENTS = ["Stocks fell sharply today.", "The puppy runs around in the park.", "A cat sleeps."]


def piper(models: Path, _: object) -> Callable[[], list[np.ndarray]]:
    from piper import PiperVoice, SynthesisConfig

    voice = PiperVoice.load(models / "piper" / "en_US-ljspeech-medium.onnx")
    plain = SynthesisConfig(noise_scale=0, noise_w_scale=0)
    return lambda: [
        np.concatenate([chunk.audio_float_array for chunk in voice.synthesize(text, plain)])
        for text in PHRASES
    ]


def whisper(models: Path, speech: list[np.ndarray]) -> Callable[[], str]:
    import onnx_asr

    model = onnx_asr.load_model("whisper", models / "whisper")
    return lambda: model.recognize(speech[0], sample_rate=RATE)


def openwakeword(_: Path, speech: list[np.ndarray]) -> Callable[[], list[float]]:
    import openwakeword
    from scipy.signal import resample_poly

    paths = [openwakeword.models["hey_jarvis"]["model_path"]]
    model = openwakeword.Model(wakeword_model_paths=paths, vad_threshold=0.3)
    sounds = [np.pad(resample_poly(each, 16000, RATE).clip(-1, 1) * 32767, 32000) for each in speech]
    chunks = [x[: len(x) // 1280 * 1280].astype(np.int16).reshape(-1, 1280) for x in sounds]
    return lambda: [max(max(model.predict(chunk).values()) for chunk in each) for each in chunks]


def fastembed(models: Path, _: object) -> Callable[[], np.ndarray]:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = "Xenova/all-MiniLM-L6-v2"
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), 384, "model.onnx")
    model = TextEmbedding(name, specific_model_path=str(models / "minilm"))
    return lambda: np.stack(list(model.embed(DOCUMENTS))) @ next(iter(model.embed([QUESTION])))


CLIENTS = {client.__name__: client for client in (piper, whisper, openwakeword, fastembed)}


class Client:
    """One of them, in another process. Each call has it do its work once."""

    def __init__(self, name: str, on_atoll: bool, models: Path, speech: object = None, log: object = None):
        launcher = ["-m", "atoll", "exec"] if on_atoll else []
        self._process = subprocess.Popen(
            [sys.executable, *launcher, "-m", "benchmarks.clients", "--serve", name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            cwd=ROOT,
            env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"},
        )
        self.runtime = self._ask((models.resolve(), speech))

    def __call__(self) -> object:
        return self._ask(None)

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate(pickle.dumps("stop"))

    def _ask(self, message: object) -> object:
        pickle.dump(message, self._process.stdin)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)


def serve(name: str) -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever the client prints is no answer.
    work = CLIENTS[name](*pickle.load(sys.stdin.buffer))
    answer = sys.modules["onnxruntime"].InferenceSession.__module__.partition(".")[0]
    while True:
        pickle.dump(answer, answers)
        answers.flush()
        if pickle.load(sys.stdin.buffer):
            return
        answer = work()


def start(*arguments: object) -> tuple[Client, float]:
    began = time.perf_counter()
    (client := Client(*arguments))()
    return client, time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CLIENT", help=", ".join(CLIENTS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--cache", help="a folder to keep compiled models in from one run to the next")
    parser.add_argument("--serve", choices=CLIENTS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(options.serve)

    from benchmarks.timing import alternate
    from tests.corpus import GATHERED

    with Client("piper", False, GATHERED) as voice:
        speech = voice()
    print("| client | atoll ms | ORT ms | speed | first start s | start s | ORT |\n|---" + "|--:" * 6 + "|")
    for name in options.names or CLIENTS:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["ATOLL_CACHE_DIR"] = options.cache or scratch
            cold, first = start(name, True, GATHERED, speech)
            with cold:
                cold()
            (ours, warm), (theirs, peer) = (start(name, side, GATHERED, speech) for side in (True, False))
            with ours, theirs:
                # ONNX Runtime's threads spin for a while after a run.
                times = alternate([ours, theirs], options.rounds, rest=0.1)
        a, b = np.median(times, axis=0) * 1e3
        speed = np.median(times[:, 1] / times[:, 0])
        print(
            f"| {name} | {a:.4g} | {b:.4g} | {speed:.2f} | {first:.1f} | {warm:.2f} | {peer:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
