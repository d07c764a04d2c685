"""What each ONNX operator means in atoll's own. Importing a module registers the mappings in it.

An operator that the standard defines as a function of others needs none, unless one is faster.
"""

from atoll.formats.onnx.mappings import (  # noqa: F401
    attention,
    convolutions,
    counting,
    detection,
    elementwise,
    experimental,
    indexing,
    lists,
    microsoft,
    microsoft_quantized,
    moves,
    noise,
    normalizations,
    pools,
    products,
    quantized,
    recurrent,
    reductions,
    resizes,
    sampling,
    signals,
)
