"""Built libraries are kept on disk, and loaded only when they are whole and nobody else could write them."""

import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from rl_lightning.compiler import toolchain

SOURCE = 'extern "C" int answer() { return 42; }'
STRANGER = 12345
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    folder = tmp_path / "above" / "the [cache] $HOME"
    monkeypatch.setenv("RL_LIGHTNING_CACHE", str(folder))
    return folder


@pytest.fixture
def builds(monkeypatch):
    """The commands that the compiler has run."""
    commands, run = [], toolchain._run
    monkeypatch.setattr(
        toolchain, "_run", lambda command, source: run(command, source) or commands.append(command)
    )
    return commands


@pytest.fixture
def open_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def load():
    """As a new run would. Returns the file that was loaded."""
    toolchain._build.cache_clear()
    library = toolchain.build(SOURCE)
    assert library.answer() == 42
    return Path(library._name)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_a_source_is_built_once_and_loaded_once(cache, builds):
    assert load() == load() and len(builds) == 1
    assert list(cache.iterdir()) == [load()]
    assert toolchain.build(SOURCE) is toolchain.build(SOURCE)


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: b"",
        lambda whole: whole[: len(whole) // 3],
        lambda whole: whole[:4096] + bytes(len(whole) - 4096),
    ],
    ids=["empty", "cut off", "zeroed"],
)
def test_a_damaged_library_is_rebuilt(cache, damage):
    def run():  # Loading a damaged library kills the process.
        script = f"from rl_lightning.compiler.toolchain import build; print(build({SOURCE!r}).answer())"
        return subprocess.check_output([sys.executable, "-c", script], text=True)

    run()
    (library,) = cache.iterdir()
    whole = library.read_bytes()
    library.write_bytes(damage(whole))
    assert run() == "42\n"
    assert whole in [each.read_bytes() for each in cache.iterdir()]


def test_a_library_under_anothers_name_is_not_loaded(cache):
    other = Path(toolchain.build(SOURCE.replace("42", "7"))._name)
    key = load().name.partition("-")[0]
    load().unlink()
    shutil.copy(other, cache / f"{key}-{other.name.partition('-')[2]}")
    load()


def test_a_new_cache_is_private_whatever_the_umask(cache, builds, open_umask):
    assert [mode(each) for each in (load(), cache, cache.parent)] == [0o700] * 3
    load()
    assert len(builds) == 1


def test_the_default_folder_is_made_private(tmp_path, monkeypatch):
    monkeypatch.delenv("RL_LIGHTNING_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (folder := tmp_path / "rl_lightning").mkdir()
    folder.chmod(0o775)
    assert load().parent == folder and mode(folder) == 0o700


def link_elsewhere(library):
    library.symlink_to(library.rename(library.parents[2] / "elsewhere.so"))


@pytest.mark.parametrize(
    "expose",
    [
        pytest.param(lambda library: library.chmod(0o720), id="group"),
        pytest.param(lambda library: library.chmod(0o702), id="everybody"),
        pytest.param(lambda library: os.chown(library, STRANGER, -1), id="owner", marks=as_root),
        pytest.param(link_elsewhere, id="link"),
    ],
)
def test_a_library_that_others_could_write_is_replaced(cache, builds, expose):
    expose(load())
    status = load().lstat()
    assert len(builds) == 2
    assert (status.st_mode, status.st_uid) == (stat.S_IFREG | 0o700, os.geteuid())


@pytest.mark.parametrize("level", [0, 1], ids=["the folder", "its parent"])
@pytest.mark.parametrize(
    "expose",
    [
        pytest.param(lambda folder: folder.chmod(0o770), id="group"),
        pytest.param(lambda folder: folder.chmod(0o707), id="everybody"),
        pytest.param(lambda folder: os.chown(folder, STRANGER, -1), id="owner", marks=as_root),
    ],
)
def test_a_folder_that_others_could_write_is_left_alone(cache, notices, expose, level):
    stored = load()
    expose(folder := stored.parents[level])
    before = mode(folder)
    assert cache not in load().parents and cache not in load().parents
    assert list(cache.iterdir()) == [stored] and mode(folder) == before
    (notice,) = notices
    assert f"other users can write to {folder})" in notice and "RL_LIGHTNING_CACHE" in notice


def test_a_sticky_folder_may_hold_the_cache_but_not_be_it(cache):
    stored = load()
    cache.parent.chmod(0o1777)
    assert load() == stored
    cache.chmod(0o1777)
    assert load() != stored


def test_a_linked_folder_is_judged_by_where_it_lies(cache, tmp_path, monkeypatch):
    stored = load()
    (tmp_path / "link").symlink_to(cache)
    monkeypatch.setenv("RL_LIGHTNING_CACHE", str(tmp_path / "link"))
    assert load() == stored
    cache.parent.chmod(0o777)
    assert load().resolve() != stored


def test_a_cache_that_cannot_be_written_is_done_without(cache, notices):
    cache.parent.touch()
    assert not load().exists()
    assert "Builds are not cached" in notices[0]


def test_nothing_is_built_where_no_folder_is_safe(cache, tmp_path, monkeypatch):
    tmp_path.chmod(0o777)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert f"other users can write to {tmp_path}" in toolchain.compiler_problem()
