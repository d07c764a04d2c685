"""Classify a folder of images with Ray Data, and print a line of JSON for each.

    python examples/score_folder.py model.tflite photos/ > scores.jsonl

The classifier is compiled once here and pickled. Each worker unpickles it, which compiles it for that
worker's own processor. This needs atoll's extra, [ray]. On a cluster, every node needs atoll and must see
the folder.
"""

import argparse
import contextlib
import io
import json
import os
import sys
import tempfile
from pathlib import Path

from PIL import Image

import atoll.tasks

IMAGE_TYPES = ["avif", "bmp", "jpeg", "jpg", "png", "webp"]


class Scorer:
    """One of Ray's workers. It gives an image's best class, or why there is none."""

    def __init__(self, classifier):
        self.classifier = classifier

    def __call__(self, file):
        try:
            [best] = self.classifier.run(Image.open(io.BytesIO(file["bytes"])))
        except (OSError, Image.DecompressionBombError, atoll.InputError) as error:
            return {"path": file["path"], "class": -1, "score": 0.0, "error": type(error).__name__}
        return {"path": file["path"], "class": best.index, "score": best.score, "error": ""}


def open_classifier(path, ends):
    """With the values that --range gives for pixels, or else those that the model says it expects."""
    image, scaling = atoll.load(path).inputs[0], {}
    if image.dtype == "uint8":  # It takes pixels as they are.
        scaling = {"mean": image.zero_point, "std": 1 / image.scale} if image.quantized else {}
    elif ends:
        std = 255 / (ends[1] - ends[0])
        scaling = {"mean": -ends[0] * std, "std": std}
    try:
        return atoll.tasks.Classifier(path, top=1, threads=1, **scaling)  # Ray gives each worker one core.
    except atoll.InputError:
        sys.exit("the model does not say which values it expects; give --range -1 1, 0 1 or 0 255")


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

    classifier = open_classifier(arguments.model, arguments.range)
    results = sys.stdout
    with contextlib.redirect_stdout(sys.stderr), cluster(arguments.address) as ray:
        files = ray.data.read_binary_files(
            os.path.abspath(arguments.folder),
            include_paths=True,
            file_extensions=IMAGE_TYPES,
            ray_remote_args={"num_cpus": 0},  # So that reading goes on when the workers have every core.
        )
        workers = ray.data.ActorPoolStrategy(min_size=1, max_size=int(ray.cluster_resources()["CPU"]))
        scored = files.map(Scorer, fn_constructor_args=(classifier,), compute=workers, num_cpus=1)
        for row in scored.iter_rows():
            print(json.dumps(dict(row)), file=results)


if __name__ == "__main__":
    main()
