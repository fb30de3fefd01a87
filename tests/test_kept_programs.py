"""Compiled programs are kept between processes, in a private folder of bounded size."""

import os
import stat
import subprocess
import sys

import jax
import pytest

from quantumdyn import _kept_programs as kept

PROGRAM = """
import jax, quantumdyn as qd
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.monitoring.register_event_listener(lambda event, **_: print(event))
assert jax.jit(lambda x: qd.sesolve(x * qd.sigmax(), [1, 0], [0, 1]).ok)(1.0)
with qd._kept_programs.compiling_afresh():
    jax.jit(lambda x: x + 1)(1.0)
"""


def run(home):
    environment = {name: x for name, x in os.environ.items() if "COMPILATION_CACHE" not in name}
    environment["XDG_CACHE_HOME"] = str(home)
    options = {"env": environment, "capture_output": True, "text": True, "check": True}
    return subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", PROGRAM], **options)


@pytest.mark.medium
def test_a_second_process_finds_the_programs_and_the_folder_is_trimmed(tmp_path):
    folder = tmp_path / "quantumdyn" / "programs"
    folder.mkdir(0o700, parents=True)
    folder.parent.chmod(0o755)
    with open(folder / "huge-cache", "wb") as sparse:
        sparse.truncate(kept.MOST_BYTES + 1)
    assert "cache_hits" not in run(tmp_path).stdout
    assert not (folder / "huge-cache").exists()
    later = run(tmp_path).stdout
    assert later.count("cache_hits") == 1 and "cache_misses" not in later


@pytest.fixture
def chosen(tmp_path, monkeypatch):
    """Gives the folder that importing would choose, with `tmp_path` as the user's cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(jax.monitoring, "register_event_listener", lambda listener: None)
    before = dict(jax.config.values)
    jax.config.update("jax_enable_compilation_cache", True)

    def choose(own=None):
        jax.config.update("jax_compilation_cache_dir", own)
        kept.keep_programs()
        return jax.config.values["jax_compilation_cache_dir"]

    yield choose
    for name in ("jax_compilation_cache_dir", "jax_enable_compilation_cache"):
        jax.config.update(name, before[name])


def test_the_folder_is_private_and_a_users_own_choice_stands(chosen, tmp_path):
    assert chosen("mine") == "mine" and not list(tmp_path.iterdir())
    folder = chosen()
    assert folder == str(tmp_path.resolve() / "quantumdyn" / "programs")
    assert stat.S_IMODE(os.stat(folder).st_mode) == 0o700
    jax.config.update("jax_enable_compilation_cache", False)
    assert chosen() is None


@pytest.mark.parametrize("opened", ["quantumdyn/programs", "quantumdyn", "."])
@pytest.mark.parametrize("mode", [0o770, 0o707])
def test_nothing_is_kept_where_others_can_write(chosen, tmp_path, opened, mode):
    assert chosen() is not None
    (tmp_path / opened).chmod(mode)
    assert chosen() is None


def test_nothing_is_kept_where_no_folder_can_be_made(chosen, tmp_path):
    (tmp_path / "quantumdyn").write_text("a file")
    assert chosen() is None


def test_trimming_spares_what_was_used_last_and_what_is_not_a_program(tmp_path):
    # The size, and when it was read and written.
    files = {"a-cache": (10, 9, 1), "b-cache": (10, 2, 2), "c-cache": (10, 3, 3)}
    files |= {"cut-short-cache": (0, 8, 8), "notes": (50, 1, 1)}
    for name, (size, *times) in files.items():
        (tmp_path / name).write_bytes(b"x" * size)
        os.utime(tmp_path / name, tuple(times))
    kept.trim(tmp_path, 25)
    assert sorted(os.listdir(tmp_path)) == ["a-cache", "c-cache", "notes"]
