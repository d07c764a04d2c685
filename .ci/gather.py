"""Downloads what `make test-clients` and `make test-corpus` run: `python .ci/gather.py`.

Files that are already there are kept.
"""

import json
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.corpus import GATHERED, ROOT

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
TOKENIZER = ["config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]
WHISPER = ["onnx/encoder_model.onnx", "onnx/decoder_model_merged.onnx", "vocab.json", "added_tokens.json"]
FOR_CLIENTS = {
    "piper": ("rhasspy/piper-voices", [VOICE, f"{VOICE}.json"]),
    "minilm": ("Xenova/all-MiniLM-L6-v2", ["onnx/model.onnx", *TOKENIZER]),
    "whisper": ("Xenova/whisper-tiny", [*WHISPER, "config.json"]),
}


def for_a_client(name: str) -> None:
    repository, files = FOR_CLIENTS[name]
    for file in files:
        if not (place := GATHERED / name / Path(file).name).exists():
            found = hf_hub_download(repository, file)
            place.parent.mkdir(parents=True, exist_ok=True)
            place.unlink(missing_ok=True)  # A link into a cache that was emptied.
            place.symlink_to(Path(found).resolve())


def main() -> None:
    get = runpy.run_path(str(ROOT / "onnx" / "get_models.py"))["get"]
    entries = json.loads((ROOT / "onnx" / "models.json").read_text())
    published = [each for each in entries if "derived" not in each["source"]]  # The others need PyTorch.
    with ThreadPoolExecutor(4) as pool:
        jobs = {name: pool.submit(for_a_client, name) for name in FOR_CLIENTS}
        jobs |= {entry["name"]: pool.submit(get, entry, GATHERED) for entry in published}
    try:
        jobs.pop("whisper").result()
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:  # Not every mirror of the hub has this export.
        print(f"Whisper could not be downloaded, so its test will be skipped: {error}", file=sys.stderr)
    for job in jobs.values():
        job.result()


if __name__ == "__main__":
    main()
