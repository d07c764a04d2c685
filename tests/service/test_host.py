import pytest

from atoll.service import settings
from atoll.system import host


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/", {"memory.max": "300000000"}),
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "300000000"}),
        ("0::/a", {"a/memory.max": "400000000", "a/memory.high": "300000000"}),
        ("4:memory:/docker/x", {"memory/memory.limit_in_bytes": "300000000"}),
    ],
)
def test_a_containers_limit_counts(tmp_path, groups, files):
    for name, text in {"groups": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert host.usable_memory(str(tmp_path / "groups"), str(tmp_path)) == 300_000_000


@pytest.mark.parametrize(("usable", "bound"), [(300, 100), (512, 156), (1000, 400), (64_000, 2000)])
def test_the_default_bound_leaves_room(monkeypatch, usable, bound):
    monkeypatch.setattr(host, "usable_memory", lambda: usable * 10**6)
    assert settings.default_memory() == bound * 10**6
