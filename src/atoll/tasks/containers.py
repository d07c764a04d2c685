"""Opening sound and video with PyAV."""

from __future__ import annotations

import warnings
from typing import Any

import av
from av.container import InputContainer

# Before version 19, a tag that is not UTF-8 would raise. From then on it is kept, and the keyword is gone.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
# Options for every protocol are given at once, since one address may lead to another.
warnings.filterwarnings("ignore", "The demuxer did not use", module=__name__)


def open_container(source: Any, options: dict[str, str], timeout: float | None = None) -> InputContainer:
    return av.open(source, "r", container_options=options, timeout=timeout, **_ANY_TAGS)
