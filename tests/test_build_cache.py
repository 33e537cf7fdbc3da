"""Built libraries are kept on disk."""

import os
from pathlib import Path

from rl_lightning.compiler import toolchain


def test_a_build_is_cached_and_a_damaged_cache_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("RL_LIGHTNING_CACHE", str(tmp_path / "first cache $HOME"))
    source = 'extern "C" int answer() { return 42; }'
    assert toolchain.build(source).answer() == 42
    (library,) = Path(os.environ["RL_LIGHTNING_CACHE"]).iterdir()
    built_at = library.stat().st_mtime_ns
    toolchain.build(source)
    assert library.stat().st_mtime_ns == built_at

    monkeypatch.setenv("RL_LIGHTNING_CACHE", str(tmp_path))
    (tmp_path / library.name).write_bytes(b"junk")
    assert toolchain.build(source).answer() == 42


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("RL_LIGHTNING_CACHE", str(tmp_path / "file" / "cache"))
    assert toolchain.build('extern "C" int answer() { return 43; }').answer() == 43
