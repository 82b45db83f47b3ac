"""Real installations, of a small package from a folder."""

import os
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from rexflow.agents.base import PythonPackages
from rexflow.agents.builtin.aider import Aider
from rexflow.agents.builtin.codex import Codex
from rexflow.agents.installation import install
from rexflow.core.errors import AgentUnusableError, InfrastructureError
from rexflow.jobs.agent_run import AgentRun
from rexflow.utils.files import home_folder

TINY = PythonPackages(("tiny",), python="{}.{}".format(*sys.version_info))


@pytest.fixture(autouse=True)
def wheels(tmp_path, monkeypatch):
    folder = tmp_path / "wheels"
    folder.mkdir()
    with zipfile.ZipFile(folder / "tiny-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "print('tiny')")
        wheel.writestr("tiny-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n")
        wheel.writestr("tiny-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("tiny-1.0.dist-info/RECORD", "")
    (tmp_path / "uv.toml").write_text(f'no-index = true\noffline = true\nfind-links = ["{folder}"]')
    monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("REXFLOW_HOME", str(tmp_path / "home"))
    return folder


def test_many_at_once_share_one_installation_and_each_use_touches_it(wheels):
    left_by_a_crash = home_folder("agents") / "aider-1.0" / "half"
    left_by_a_crash.mkdir(parents=True)
    with ThreadPoolExecutor(4) as threads:
        (installed,) = set(threads.map(lambda _: install("aider", TINY, "1.0"), range(4)))
    assert subprocess.check_output([installed.executable, "-m", "tiny"]) == b"tiny\n"
    assert not left_by_a_crash.exists()
    next(wheels.iterdir()).unlink()
    os.utime(installed.folders[0], (0, 0))
    assert install("aider", TINY, "1.0") == installed
    assert installed.folders[0].stat().st_mtime > 0


def test_a_program_that_has_lost_a_file_is_reported_and_installed_again():
    installed = install("aider", TINY, "1.0")
    installed.own.raise_if_damaged()
    (module,) = installed.folders[0].glob("lib/*/site-packages/tiny.py")
    module.unlink()
    os.utime(module.parent, (0, 0))  # a purge comes later than one tick of the clock

    with pytest.raises(InfrastructureError, match="lost files"):
        installed.own.raise_if_damaged()
    again = install("aider", TINY, "1.0")
    again.own.raise_if_damaged()
    assert module.exists()
    with pytest.raises(InfrastructureError):  # a neighbour that ran meanwhile
        installed.own.raise_if_damaged()


def test_what_the_first_release_installed_is_kept(wheels):
    (install("aider", TINY, "1.0").folders[0] / "installed").write_bytes(b"")
    next(wheels.iterdir()).unlink()
    install("aider", TINY, "1.0").own.raise_if_damaged()


def test_an_attempt_whose_program_lost_a_file_does_not_count(bench, model, monkeypatch):
    def lose_a_file(*_):
        (home_folder("agents") / "aider-1.0/lock.txt").unlink()

    monkeypatch.setattr(Aider, "package", TINY)
    monkeypatch.setattr(AgentRun, "run", lose_a_file)
    with pytest.raises(InfrastructureError, match="lost files while the agent ran"):
        bench.run(kind="aider", version="1.0", model="openai/m", base_url=model.url)


def test_a_version_that_does_not_exist_is_named_and_leaves_nothing():
    with pytest.raises(AgentUnusableError, match=r"aider-2\.0\. Check the agent's version"):
        install("aider", TINY, "2.0")
    assert not (home_folder("agents") / "aider-2.0").exists()


def test_without_npm_the_message_says_what_to_install(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(AgentUnusableError, match="Install Node"):
        install("codex", Codex.package, "1.0")


def test_a_program_that_cannot_start_is_our_fault(bench, model, monkeypatch):
    monkeypatch.setattr(Aider, "package", TINY)
    with pytest.raises(InfrastructureError, match=r"(?s)before its model answered.*No module named aider"):
        bench.run(kind="aider", version="1.0", model="openai/m", base_url=model.url)
