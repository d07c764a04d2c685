"""birdnetlib, unchanged, with the models in its own wheel."""

import json
import subprocess
import sys
import wave
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import soundfile

from benchmarks.birdnet import RATE, song
from tests.clients.needs import needs

PROGRAM = """
import datetime, json, sys
from birdnetlib import Recording
from birdnetlib.analyzer import Analyzer

analyzer = Analyzer()
anywhere = Recording(analyzer, "song.wav", min_conf=0.2)
anywhere.analyze()
detections = anywhere.detections
anywhere.extract_embeddings()
here = Recording(analyzer, "song.wav", lat=42.5, lon=-76.5, date=datetime.date(2024, 5, 10), min_conf=0.2)
here.analyze()
with open(sys.argv[1], "w") as file:
    json.dump({
        "runtime": type(analyzer.interpreter).__module__,
        "detections": detections + here.detections,
        "species": sorted(analyzer.custom_species_list),
        "embeddings": [each["embeddings"] for each in anywhere.embeddings],
    }, file)
"""
DETECTIONS = """
import json
from birdnetlib import Recording
from birdnetlib.analyzer import Analyzer

recording = Recording(Analyzer(), "song.wav", min_conf=0.2)
recording.analyze()
print(json.dumps({f"{d['start_time']:g} {d['label']}": d["confidence"] for d in recording.detections}))
"""
# birdnetlib knows LiteRT only by its old name. Without the flag, LiteRT's delegate hides the embeddings.
ON_LITERT = """
import functools, runpy, sys, types
from ai_edge_litert import interpreter
interpreter.Interpreter = functools.partial(interpreter.Interpreter, experimental_preserve_all_tensors=True)
sys.modules["tflite_runtime"] = types.SimpleNamespace(interpreter=interpreter)
sys.modules["tflite_runtime.interpreter"] = interpreter
runpy.run_path("program.py")
"""


@needs("birdnetlib")
def test_the_same_detections_and_embeddings_as_on_litert(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    with wave.open(str(tmp_path / "song.wav"), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes((song() * 32767).astype("<i2").tobytes())

    def run(*arguments):
        command = [sys.executable, "-c", *arguments, "results.json"]
        subprocess.run(command, cwd=tmp_path, check=True, timeout=900)
        return json.loads((tmp_path / "results.json").read_text())

    theirs, ours = run(ON_LITERT), run("from atoll.cli import main; main()", "exec", "program.py")
    assert (theirs["runtime"], ours["runtime"]) == ("ai_edge_litert.interpreter", "atoll.tflite.interpreter")
    assert len(theirs["detections"]) >= 5
    assert ours["detections"] == [pytest.approx(each, abs=1e-3) for each in theirs["detections"]]
    assert ours["species"] == theirs["species"] != []
    assert np.shape(theirs["embeddings"]) == (4, 1024)
    np.testing.assert_allclose(ours["embeddings"], theirs["embeddings"], atol=2e-3)


@needs("birdnetlib")
def test_the_command_line_gives_birdnetlibs_species_and_confidences(tmp_path):
    folder = Path(find_spec("birdnetlib").origin).parent / "models" / "analyzer"
    [model], [labels] = folder.glob("*_6K_V2.4_Model_FP32.tflite"), folder.glob("*_6K_V2.4_Labels.txt")
    soundfile.write(tmp_path / "song.wav", song(), RATE)
    (tmp_path / "program.py").write_text(DETECTIONS)
    options = [
        "--sample-rate",
        str(RATE),
        "--activation",
        "sigmoid",
        "--threshold",
        "0.2",
        "--format",
        "jsonl",
    ]

    def printed(*arguments):
        command = [sys.executable, "-m", "atoll", *arguments]
        return subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, check=True
        ).stdout.splitlines()

    expected = json.loads(printed("exec", "program.py")[-1])
    found = {
        f"{record['start']:g} {each['label']}": each["score"]
        for record in map(json.loads, printed("run", model, "song.wav", "--labels", labels, *options))
        for each in record["classes"]
    }
    assert found == pytest.approx(expected, abs=1e-4) and found
