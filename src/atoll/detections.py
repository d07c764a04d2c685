"""Turn the outputs of SSD and YOLO detectors into boxes. Outputs are real values: dequantize them first."""

from atoll.tasks.boxes import Detections, decode_ssd, decode_yolo

__all__ = ["Detections", "decode_ssd", "decode_yolo"]
