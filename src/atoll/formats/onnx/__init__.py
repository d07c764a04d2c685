"""ONNX files. `reader` makes a node of each of theirs, and `mappings` says what those mean in atoll's terms.

An ONNX file seldom states the rank of a tensor, let alone its shape. So a mapping is followed while the
model is specialised, when both are known. Only reading needs the `onnx` package.
"""
