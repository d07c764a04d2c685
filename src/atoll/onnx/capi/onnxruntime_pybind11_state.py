"""ONNX Runtime's exceptions. As there, each derives straight from `Exception`."""


class Fail(Exception):
    """The model cannot be loaded or run."""


class InvalidArgument(Exception):
    """An input or output has a wrong name, type, rank or size."""


class InvalidProtobuf(Exception):
    """The file is no ONNX model."""


class NoSuchFile(Exception):
    pass


# Programs catch these too, but only the real ONNX Runtime raises them.
class NotImplemented(Exception):
    pass


class EngineError(Exception):
    pass


class EPFail(Exception):
    pass


class InvalidGraph(Exception):
    pass


class ModelLoaded(Exception):
    pass


class NoModel(Exception):
    pass


class NotFound(Exception):
    pass


class RuntimeException(Exception):
    pass
