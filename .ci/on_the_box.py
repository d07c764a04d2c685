"""What .ci/wheels runs with only the small wheel installed, on what for_the_box.py has made."""

import importlib.util
import logging
import os

import numpy as np
import onnxruntime
from pycoral.adapters import classify
from tflite_runtime.interpreter import Interpreter

import atoll
from atoll.tasks import Classifier

assert not [name for name in ("llvmlite", "PIL", "av", "onnx") if importlib.util.find_spec(name)]
notices = []
logging.getLogger("atoll").addHandler(handler := logging.Handler())
handler.emit = notices.append
expected, key = np.load("expected.npz"), os.environ["ATOLL_PUBLIC_KEY"]

net = atoll.compile("model.atoll", public_key=key)
assert [step.device for step in net.plan] == ["cpu"]
np.testing.assert_array_equal(net.run(expected["image"])[0], expected["scores"])

interpreter = Interpreter("model.atoll", num_threads=2)
interpreter.allocate_tensors()
interpreter.set_tensor(interpreter.get_input_details()[0]["index"], expected["image"])
interpreter.invoke()
assert classify.get_classes(interpreter, top_k=1)[0].id == expected["scores"].argmax()

[scores] = onnxruntime.InferenceSession("colours.atoll").run(None, {"x": np.ones((1, 3, 8, 8), np.float32)})
np.testing.assert_allclose(scores, 1 / 3, rtol=1e-6)

assert Classifier("model.atoll", public_key=key).run(expected["frame"])[0].label == expected["label"]
green = np.full((20, 30, 3), (0, 255, 0), np.uint8)
assert Classifier("task.atoll", public_key=key).run(green)[0].label == "green"
assert not notices, notices

# The package has no code for this scaling.
assert Classifier("task.atoll", public_key=key, mean=1, std=2).run(green)[0].label == "green"
assert ["NumPy" in notice.getMessage() for notice in notices] == [True]

for name in ("model.tflite", "colours.onnx"):
    try:
        atoll.compile(name)
    except atoll.DeviceError as error:
        assert "install the full atoll" in str(error)
    else:
        raise AssertionError(f"{name} was compiled")
print(f"the small wheel ran its packages on {os.uname().machine}")
