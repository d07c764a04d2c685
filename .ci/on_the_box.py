"""What .ci/wheels runs with only the small wheel installed, in a folder with a signed package of the demo."""

import importlib.util
import os

import numpy as np

import atoll
from atoll.coral.adapters import classify
from atoll.tflite import Interpreter

assert not [name for name in ("llvmlite", "PIL", "av", "onnx") if importlib.util.find_spec(name)]
image, expected = np.load("image.npy"), np.load("expected.npy")
net = atoll.compile("model.atoll", public_key="release.pub")
assert [step.device for step in net.plan] == ["cpu"]
np.testing.assert_array_equal(net.run(image)[0], expected)

os.environ["ATOLL_PUBLIC_KEY"] = "release.pub"
interpreter = Interpreter("model.atoll", num_threads=2)
interpreter.allocate_tensors()
interpreter.set_tensor(interpreter.get_input_details()[0]["index"], image)
interpreter.invoke()
np.testing.assert_array_equal(interpreter.get_tensor(interpreter.get_output_details()[0]["index"]), expected)
assert classify.get_classes(interpreter, top_k=1)[0].id == expected.argmax()

try:
    atoll.compile("model.tflite")
except atoll.DeviceError as error:
    assert "install the full atoll" in str(error)
else:
    raise AssertionError("it compiled")
print(f"the small wheel ran a package on {os.uname().machine}")
