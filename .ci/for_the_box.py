"""What .ci/wheels runs with the full wheel, beside the demo: an ONNX model, and the right answers."""

import numpy as np
import onnx.parser

import atoll
from atoll.tasks import Classifier

net = atoll.compile("model.tflite", devices=["reference"])
image = np.random.default_rng(0).integers(0, 256, net.inputs[0].shape, np.uint8)
frame = np.random.default_rng(1).integers(0, 256, (48, 64, 3), np.uint8)
best = Classifier("model.tflite").run(frame)[0]
np.savez("expected.npz", image=image, scores=net.run(image)[0], frame=frame, label=best.label)
text = """<ir_version: 8, opset_import: ["": 17]>
    colours (float[1, 3, 8, 8] x) => (float[1, 3] y) {
        means = ReduceMean<axes = [2, 3], keepdims = 0>(x)
        y = Softmax(means)
    }"""
onnx.save(onnx.parser.parse_model(text), "colours.onnx")
Classifier("colours.onnx", mean=0, std=255, labels=["red", "green", "blue"]).save(
    "task.atoll", "release.key", targets=["x86-64", "pi4"]
)
