from pathlib import Path

import pytest

from tests.cli.models import TWO, fixed


def classify(command, labels, *options):
    Path("labels.txt").write_text(labels)
    return command("run", fixed([[0.1, 0.7, 0.2]]), TWO, "--labels", "labels.txt", *options)


@pytest.mark.parametrize(
    ("labels", "options", "said"),
    [
        ("background\na\nb\nc", [], "shifted by one"),
        ("Label\na\nb\nc", [], "is the heading"),
        ("1 a\n2 b\n3 c", [], "counts from 1"),
        ("\na\n\nb\nc", [], "blank lines"),
        ("a\nb\nc\n\nSome remark.", [], "is a remark"),
        ("b\nc", ["--label-offset", -1], ""),
        ("x\ny\na\nb\nc", ["--label-offset", 2], ""),
    ],
)
def test_labels_move_only_with_a_notice_or_on_request(atoll_command, labels, options, said):
    outcome = classify(atoll_command, labels, *options)
    assert outcome.out.startswith("0.700  b\n0.200  c\n")
    assert said in outcome.err


@pytest.mark.parametrize(
    ("labels", "count"), [("a\nb", 2), ("a\nb\nc\nd", 4), ("0 a\n1 b", 2), ("a\nb\nc\nbackground", 4)]
)
def test_other_counts_are_refused(refused, labels, count):
    assert f"has {count} labels, but the model has 3 classes" in classify(refused, labels)
