"""The corpus's ONNX models agree with ONNX Runtime, wholly in generated code."""

import json
import runpy

import numpy as np
import pytest

import atoll
from tests import corpus
from tests.formats.onnx.support import peer

LISTING = corpus.ROOT / "onnx" / "models.json"
ENTRIES = {each["name"]: each for each in json.loads(LISTING.read_text())} if LISTING.exists() else {}
TEXTS = [(3, 17), (1, 2), (2, 100)]
# Other shapes, for each input that has the same shape as the first.
SIZES = {
    "yolov8n_nudenet_320_fp32": [(1, 3, 224, 288), (1, 3, 160, 96)],
    "deimv2_atto_320_fp32": [(2, 3, 320, 320)],
    "yunet_640_fp32": [(1, 3, 320, 480), (1, 3, 160, 192)],
    "realesrgan_x4_fp16": [(1, 3, 50, 33), (1, 3, 7, 20)],
    "opennsfw_224_qoperator_int8": [(2, 224, 224, 3)],
    "crnn_ocr_dynamic_int8": [(1, 1, 64, 200), (1, 1, 64, 77)],
    "silero_vad_batch_fp32": [(100, 576), (1, 576)],
    "openwakeword_melspectrogram_fp32": [(2, 5000), (1, 512)],
    "openwakeword_embedding_fp32": [(5, 76, 32, 1), (2, 76, 32, 1)],
    "piper_ljspeech_medium_fp32": [(1, 60), (1, 21)],
    "kokoro_82m_fp32": [(1, 15)],
    "minilm_l6_fp32": TEXTS,
    "minilm_l6_dynamic_int8": TEXTS,
    "minilm_l6_matmulnbits_int4": TEXTS,
}
# In these, a last bit of a float sum tips a rounding, or a phase, and the change grows. ONNX Runtime's two
# levels then differ by up to 16% in MiniLM and 4% in Kokoro, or by chance not at all, and which it is depends
# on the processor. So they are allowed a share that no luck passes. Kokoro with an exact STFT is 37% away.
UNSTEADY = {
    "minilm_l6_dynamic_int8": 0.3,
    "kokoro_82m_fp32": 0.12,
    "crnn_ocr_dynamic_int8": 0.02,
    "smart_turn_qdq_int8": 0.05,
}
STATES = {  # From each output that is state to its input.
    "silero_vad_fp32": {"stateN": "state"},
    "silero_vad_batch_fp32": {"hn": "h", "cn": "c"},
    "gtcrn_stream_fp32": {f"{kind}_cache_out": f"{kind}_cache" for kind in ("conv", "tra", "inter")},
    "whisper_tiny_decoder_fp32": {
        f"present.{layer}.decoder.{part}": f"past_key_values.{layer}.decoder.{part}"
        for layer in range(4)
        for part in ("key", "value")
    },
}


def rms(x):
    return np.sqrt(np.mean(np.square(x))) if x.size else 0


def feed_for(name, shape=None, seed=0):
    ports = [dict(port) for port in ENTRIES[name]["inputs"]]
    first = ports[0]["shape"]
    for port in ports if shape else ():
        if port["name"] == "input_lengths":
            port["value"] = shape[1]
        elif port["name"] == "orig_target_sizes":
            port["shape"] = shape[0], 2
        elif port["shape"] == first:
            port["shape"] = shape
            if isinstance(phonemes := port.get("value"), list):
                port["value"] = phonemes[: shape[1] - 1] + phonemes[-1:]
    return runpy.run_path(str(LISTING.with_name("get_models.py")))["feed"]({"inputs": ports}, seed)


class Trio:
    """A model on atoll, and on ONNX Runtime with and without its optimizations."""

    def __init__(self, name, feed):
        path = corpus.gathered(f"{name}.onnx")
        if "derived" in ENTRIES[name]["source"] and not path.exists():
            pytest.skip("it is exported with PyTorch, which the corpus's get_models.py installs")
        shapes = {key: x.shape for key, x in feed.items()}
        self.net = atoll.compile(path, devices=["cpu"], input_shapes=shapes)
        self.sessions = [peer(str(path), optimized) for optimized in (True, False)]
        self.share = UNSTEADY.get(name, 0.001 if name.endswith("fp32") else 0.01)

    def agreed(self, *feeds):
        """Each one's results. atoll's lie within twice the others' distance, and a share of their size."""
        ours = self.net.run(*(feeds[0][port.name] for port in self.net.inputs))
        theirs = [session.run(None, feed) for session, feed in zip(self.sessions, feeds[1:], strict=True)]
        names = [port.name for port in self.net.outputs]
        results = [dict(zip(names, each, strict=True)) for each in (ours, *theirs)]
        compared = [results[0], *(in_order_of(results[0], each) for each in results[1:])]
        for name in names:
            got, first, second = (each[name].astype(float) for each in compared)
            assert got.shape == first.shape, name
            allowed = 2 * rms(first - second) + self.share * rms(first)
            assert min(rms(got - first), rms(got - second)) <= allowed, name
        return results


def in_order_of(ours, theirs):
    """Detections whose scores nearly tie may swap, or drop off the end."""
    if "scores" not in ours:
        return theirs
    a, b = (np.dstack([each["boxes"], each["labels"], each["scores"]]) for each in (ours, theirs))
    nearest = abs(a[:, :, None] - b[:, None]).sum(-1).argmin(-1)
    return {name: x[np.arange(len(x))[:, None], nearest] for name, x in theirs.items()}


@pytest.mark.parametrize("name", sorted(ENTRIES.keys() - STATES.keys()))
def test_a_model_at_its_sizes(name):
    corpus.gathered()
    feeds = [feed_for(name, shape) for shape in (None, *SIZES.get(name, ()))]
    trio = Trio(name, feeds[0])
    for feed in feeds:
        results = trio.agreed(feed, feed, feed)
        if name == "minilm_l6_dynamic_int8":  # It is as near to the model in floats as ONNX Runtime is.
            [wanted] = peer(str(corpus.gathered("minilm_l6_fp32.onnx"))).run(None, feed)
            ours, *theirs = (rms(each["last_hidden_state"] - wanted) for each in results)
            assert ours < 1.25 * max(theirs)


@pytest.mark.parametrize("name", STATES)
def test_a_stream_over_a_hundred_steps(name):
    corpus.gathered()
    feed = feed_for(name, (3, 576) if "batch" in name else None)
    trio, feeds, (signal, like) = Trio(name, feed), [feed] * 3, next(iter(feed.items()))
    random = np.random.default_rng(0)
    for _ in range(100):
        answers = trio.agreed(*feeds)
        step = (
            random.uniform(-1, 1, like.shape)
            if like.dtype.kind == "f"
            else random.integers(0, 50000, like.shape)
        )
        feeds = [
            feed
            | {signal: step.astype(like.dtype)}
            | {to: results[source] for source, to in STATES[name].items()}
            for results in answers
        ]
    for output, wanted in answers[1].items():  # However far ONNX Runtime's own two have drifted apart.
        assert rms(answers[0][output] - wanted) <= 0.001 * rms(wanted), output
    if "batch" in name:
        for shape in (None, *SIZES[name]):
            trio.agreed(*[feed_for(name, shape)] * 3)
