"""Small ONNX models for the drop-in's tests."""

import onnx
import onnx.parser


def model(text, domains="", **metadata):
    parsed = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 19{domains}], producer_name: "tests", model_version: 3>\n{text}'
    )
    onnx.helper.set_model_props(parsed, metadata)
    return parsed.SerializeToString()


FREE = model(
    """free (float[batch, 3] x, int64[?] picks, float gain) => (float[batch, 3] y, float[?, 3] rows) {
        y = Mul(x, gain)
        rows = Gather(y, picks)
    }""",
    labels="a,b",
)
FIXED = model("fixed (float[2, 3] x) => (float[n, m] y) { y = Neg(x) }")
# The real ONNX Runtime has this operator, and atoll does not.
FOREIGN = model(
    "foreign (float[2, 3] x) => (float[2, 3] y) { y = ai.onnx.ml.Binarizer(x) }", ', "ai.onnx.ml": 3'
)
WITH_DEFAULT = model(
    "default (float[2] x, float[2] w) => (float[2] y) <float[2] w = {1, 2}> { y = Add(x, w) }"
)
