"""Classify a folder of images with Ray Data, and print a line of JSON for each.

    python examples/score_folder.py model.tflite photos/ > scores.jsonl

The net is compiled once here and pickled. Each worker unpickles it, which compiles it for that worker's own
processor. This needs atoll's extra, [ray]. On a cluster, every node needs atoll and must see the folder.
"""

import argparse
import contextlib
import io
import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import atoll
from atoll.tasks import pixels
from atoll.tasks.description import ModelDescription

IMAGE_TYPES = ["bmp", "jpeg", "jpg", "png", "webp"]


class Classifier:
    """One of Ray's workers. It gives an image's best class, or why there is none."""

    def __init__(self, net, table):
        self.net, self.table = net, table

    def __call__(self, file):
        try:
            image = self.read(file["bytes"])
        except (OSError, Image.DecompressionBombError) as error:
            return {"path": file["path"], "class": -1, "score": 0.0, "error": type(error).__name__}
        scores = self.net.outputs[0].dequantize(self.net.run(image)[0]).ravel()
        return {
            "path": file["path"],
            "class": int(scores.argmax()),
            "score": float(scores.max()),
            "error": "",
        }

    def read(self, data):
        port = self.net.inputs[0]
        _, height, width, channels = port.shape
        image = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("L" if channels == 1 else "RGB")
        return self.table.convert(
            np.asarray(image.resize((width, height), Image.BILINEAR)).reshape(port.shape)
        )


def pixel_table(path, net, ends):
    """Turns pixels into the values that --range gives, or else that the model says it expects."""
    port = net.inputs[0]
    layout = pixels.image_layout(port.shape)
    if ends and port.dtype != np.uint8:
        std = 255 / (ends[1] - ends[0])
        return pixels.PixelTable(port, layout, pixels.Scaling((-ends[0] * std,), (std,)))
    told = pixels.preparation(ModelDescription(atoll.load(path), net.inputs, net.outputs), layout)
    if told is None and port.dtype != np.uint8:
        sys.exit("the model does not say which values it expects; give --range -1 1, 0 1 or 0 255")
    return pixels.PixelTable(port, layout, told and told.scaling)


@contextlib.contextmanager
def cluster(address):
    """Ray, on the cluster at `address` or else on a local one that keeps to this machine."""
    with tempfile.TemporaryDirectory() as home:
        if address is None:
            # Even with statistics off, Ray queries cloud metadata addresses unless it finds this file.
            Path(home, "ray_bootstrap_config.yaml").write_text("{}")
            os.environ.setdefault("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
            os.environ.setdefault("PYTHONUSERBASE", os.path.expanduser("~/.local"))
            os.environ["HOME"] = home
            os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
            os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Means loopback only, on Linux too.
        import ray

        ray.init(address or "local", include_dashboard=False, log_to_driver=False)
        try:
            yield ray
        finally:
            ray.shutdown()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="an image classifier")
    parser.add_argument("folder")
    parser.add_argument("--address", help="of a running cluster, in place of a local one")
    parser.add_argument(
        "--range",
        nargs=2,
        type=float,
        metavar=("BLACK", "WHITE"),
        help="the values that the model expects, unless it takes uint8 pixels or says so itself",
    )
    arguments = parser.parse_args()

    net = atoll.compile(arguments.model, threads=1)  # Ray gives each worker one core.
    table = pixel_table(arguments.model, net, arguments.range)
    results = sys.stdout
    with contextlib.redirect_stdout(sys.stderr), cluster(arguments.address) as ray:
        files = ray.data.read_binary_files(
            os.path.abspath(arguments.folder),
            include_paths=True,
            file_extensions=IMAGE_TYPES,
            ray_remote_args={"num_cpus": 0},  # So that reading goes on when the workers have every core.
        )
        workers = ray.data.ActorPoolStrategy(min_size=1, max_size=int(ray.cluster_resources()["CPU"]))
        scored = files.map(Classifier, fn_constructor_args=(net, table), compute=workers, num_cpus=1)
        for row in scored.iter_rows():
            print(json.dumps(dict(row)), file=results)


if __name__ == "__main__":
    main()
