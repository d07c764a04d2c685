"""What it means to agree with LiteRT, and realistic inputs to ask it on. Benchmarks use this too."""

import wave
import zlib

import numpy as np
from PIL import Image

import atoll
from tests import corpus

PHOTOS = ("parrot.jpg", "grace_hopper.bmp", "cat.bmp", "bird_segmentation.bmp")
PRODUCTS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "BATCH_MATMUL")
SOUNDS = ("yes_1000ms.wav", "no_1000ms.wav")

# The manifest's descriptions of preprocessing, by how they begin.
PREPROCESSING = {
    "pixels 0..255": lambda pixels: pixels,
    "pixel - 128": lambda pixels: pixels - 128,
    "pixel / 255": lambda pixels: pixels / 255,
    "pixel / 127.5 - 1": lambda pixels: pixels / 127.5 - 1,
    "pixels / 255, minus": lambda pixels: (pixels / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225),
}
USUAL_PREPROCESSING = {"uint8": "pixels 0..255", "int8": "pixel - 128", "float32": "pixel / 255"}


class LiteRT:
    """A model, as a path or bytes, in LiteRT. `kernels` is "default", "reference" or "optimised"."""

    def __init__(self, model, kernels="default", *, signature=None, input_shapes=None):
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        resolver = {
            "default": OpResolverType.AUTO,
            "reference": OpResolverType.BUILTIN_REF,
            "optimised": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        }[kernels]
        source = {"model_content": model} if isinstance(model, bytes) else {"model_path": str(model)}
        self.interpreter = Interpreter(**source, num_threads=1, experimental_op_resolver_type=resolver)
        self._inputs = [detail["index"] for detail in self.interpreter.get_input_details()]
        for index, shape in zip(self._inputs, input_shapes or (), strict=False):
            self.interpreter.resize_tensor_input(index, shape)
        self.interpreter.allocate_tensors()
        self._outputs = [detail["index"] for detail in self.interpreter.get_output_details()]
        self._runner = signature and self.interpreter.get_signature_runner(signature)

    def run(self, *inputs, **named):
        """A list for arrays in order, or with a signature, a dict for arrays by name."""
        if self._runner:
            return self._runner(**named)
        for index, array in zip(self._inputs, inputs, strict=True):
            self.interpreter.set_tensor(index, array)
        self.interpreter.invoke()
        return [self.interpreter.get_tensor(index) for index in self._outputs]


def rms(values):
    return float(np.sqrt(np.mean(np.square(np.abs(values), dtype=np.float64)))) if values.size else 0.0


def distance_and_allowance(got, default, reference, *, quantized):
    """An output agrees if the first is at most the second.

    The first is its RMS distance to the nearer of LiteRT's two results. The second is twice the distance
    between those, plus one step for integers, or else plus 0.1% of the output's RMS, or 1% if the model
    is quantized.
    """
    integer = default.dtype.kind in "biu"
    got, default, reference = (np.asarray(each, np.float64) for each in (got, default, reference))
    margin = 1.0 if integer else rms(default) * (0.01 if quantized else 0.001)
    return min(rms(got - default), rms(got - reference)), 2 * rms(default - reference) + margin


def disagreements(got, default, reference, *, quantized):
    """A line for each output, in these three lists, that does not agree."""
    lines = []
    for position, arrays in enumerate(zip(got, default, reference, strict=True)):
        kinds = [f"{array.dtype}{list(array.shape)}" for array in arrays[:2]]
        if kinds[0] != kinds[1]:
            lines.append(f"output {position} is {kinds[0]} instead of {kinds[1]}")
            continue
        distance, allowance = distance_and_allowance(*arrays, quantized=quantized)
        if not distance <= allowance:
            lines.append(f"output {position} is {distance:.4g} from LiteRT's, and may be {allowance:.4g}")
    return lines


def is_quantized(name):
    return not corpus.manifest()[name]["number_type"].startswith("float")


def quantizes_activations(path):
    """Whether any product in a model has float activations and integer weights."""
    model = atoll.load(path)
    nodes = (node for graph in model.graphs() for node in graph.nodes if node.operator in PRODUCTS)
    return any((node.input(0).dtype.kind, node.input(1).dtype.kind) == ("f", "i") for node in nodes)


def run_steps(runner, steps):
    """Each output over consecutive runs, which are stacked along a new first axis."""
    return [np.stack(each) for each in zip(*[runner.run(*inputs) for inputs in steps], strict=True)]


def expected(name, steps):
    """What `run_steps` gives for a corpus model with LiteRT's default and its reference kernels."""
    default = run_steps(LiteRT(corpus.model(name)), steps)
    if corpus.manifest()[name].get("runs_in_litert_without_xnnpack") is False:
        return default, default
    return default, run_steps(LiteRT(corpus.model(name), "reference"), steps)


def realistic_inputs(name, step=0):
    """A corpus model's inputs: photos, speech or token ids where it takes those, and else seeded noise."""
    corpus.shared()
    entry = corpus.manifest()[name]
    answers = entry.get("known_answers", [])
    if step < len(answers):
        return known_inputs(name, answers[step])
    random = np.random.default_rng([zlib.crc32(name.encode()), step])
    return [_realistic(port, answers, step, random) for port in entry["inputs"]]


def known_inputs(name, answer):
    """The inputs of one of the manifest's known answers."""
    [port] = corpus.manifest()[name]["inputs"]
    if "input_ids" in answer:
        ids = np.zeros(port["shape"], port["dtype"])
        ids.flat[: len(answer["input_ids"])] = answer["input_ids"]
        return [ids]
    if answer["input"].endswith(".wav"):
        return [sound(answer["input"], port["shape"])]
    return [photo(answer["input"], port, answer["preprocess"])]


def photo(file, port, preprocess):
    _, height, width, _ = port["shape"]
    with Image.open(corpus.shared("inputs", file)) as image:
        pixels = np.asarray(image.convert("RGB").resize((width, height), Image.BILINEAR), np.float64)
    [convert] = [function for start, function in PREPROCESSING.items() if preprocess.startswith(start)]
    values = convert(pixels)[None]
    return _stored(values, port) if "quantized" in preprocess else values.astype(port["dtype"])


def sound(file, shape):
    with wave.open(str(corpus.shared("inputs", file))) as clip:
        samples = np.frombuffer(clip.readframes(clip.getnframes()), np.int16)
    return np.resize(samples / np.float32(32768), shape).astype(np.float32)


def _realistic(port, answers, step, random):
    shape, dtype = port["shape"], np.dtype(port["dtype"])
    if len(shape) == 4 and shape[3] == 3:
        preprocess = answers[0]["preprocess"] if answers else USUAL_PREPROCESSING[dtype.name]
        return photo(PHOTOS[step % len(PHOTOS)], port, preprocess)
    if dtype == np.float32 and max(shape) > 8000:
        return sound(SOUNDS[step % len(SOUNDS)], shape)
    if dtype == np.bool_:
        return random.random(shape) < 0.1
    if dtype == np.int32:  # Indices, which even a small table has.
        return random.integers(0, 16, shape, dtype)
    if dtype.kind == "f":
        return random.standard_normal(shape, dtype)
    limits = np.iinfo(dtype)
    values = random.normal(port.get("zero_point", 0), (limits.max - limits.min) / 6, shape)
    return np.clip(np.rint(values), limits.min, limits.max).astype(dtype)


def _stored(values, port):
    if "scale" not in port:
        return values.astype(port["dtype"])
    limits = np.iinfo(port["dtype"])
    steps = np.rint(values / port["scale"]) + port["zero_point"]
    return np.clip(steps, limits.min, limits.max).astype(port["dtype"])
