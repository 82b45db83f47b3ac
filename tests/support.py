"""Small tasks, patches and submissions for tests, and the command line."""

import contextlib
import difflib
import os
import socket
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
import tomli_w

from rexflow.environments.cache import built_once
from rexflow.sandboxes.registry import get_sandbox
from tests.waiting import wait_for as wait_for

ROOT = Path(__file__).parent.parent
HAS_BUBBLEWRAP = get_sandbox("bubblewrap").unavailable() is None
SANDBOX = "bubblewrap" if HAS_BUBBLEWRAP else "process"
needs_isolation = pytest.mark.skipif(not HAS_BUBBLEWRAP, reason="bubblewrap does not work here")

ORIGINAL = "echo 'accuracy: 0.1'\n"
SOLVED = "echo 'accuracy: 0.5'\n"
INSTRUCTIONS = "Raise the accuracy.\n\n### Hints\nLook at the script.\n\n### More detailed hints\nPrint it.\n"


def patch_to(script, original=ORIGINAL, path="run_final.sh"):
    """A patch that turns the task's script into this one."""
    lines = original.splitlines(keepends=True), script.splitlines(keepends=True)
    return "".join(difflib.unified_diff(*lines, f"a/{path}", f"b/{path}"))


def write_files(folder, files):
    """Each value is a file's text or bytes, a Path for a link to point to, or None for no file."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        if content is None:
            continue
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            (folder / name).symlink_to(content)
        else:
            (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def make_task(folder, *, solution=SOLVED, ranges=None, files=None, execution=None, **tables):
    """A task that prints an accuracy of 0.1, where gold prints 0.5. `ranges={}` leaves it ungraded."""
    spec = {
        "format": 1,
        "execution": execution or {},
        "metrics": [{"name": "accuracy", "pattern": r"accuracy: (\S+)"}],
    }
    ranges = {"accuracy": {"low": 0.45, "high": 0.55}} if ranges is None else ranges
    contents = {
        "task.toml": tomli_w.dumps(spec | tables),
        "instructions.md": INSTRUCTIONS,
        "repo/run_final.sh": ORIGINAL,
        "gold/solution.patch": solution and patch_to(solution),
        "gold/ranges.toml": tomli_w.dumps(ranges),
        **(files or {}),
    }
    return write_files(folder, {name: text for name, text in contents.items() if text})


def make_submission(path, patches):
    """A ZIP in the official layout, from patches by task."""
    with zipfile.ZipFile(path, "w") as archive:
        for task, patch in patches.items():
            archive.writestr(f"{task}/agent.patch", patch)
            archive.writestr(f"{task}/agent.log", f"worked on {task}\n")
    return path


def command_line(*arguments):
    return [sys.executable, "-m", "rexflow", *map(str, arguments)]


def rexflow(*arguments, cwd=None, **variables):
    """Run the real command. Ask for the `prefect_server` fixture, or each run starts a server of its own."""
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    return subprocess.run(command_line(*arguments), capture_output=True, text=True, cwd=cwd, env=environment)


def files_under(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def files_that_hold(text, *folders):
    holding = []
    for parent, _, names in (found for folder in folders for found in os.walk(folder)):
        for path in (Path(parent, name) for name in names):
            with contextlib.suppress(FileNotFoundError):  # a server or a pool may be at work there
                if path.is_file() and text.encode() in path.read_bytes():
                    holding.append(path)
    return holding


def free_ports(number):
    with contextlib.ExitStack() as held:
        listeners = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(number)]
        return [listener.getsockname()[1] for listener in listeners]


def stand_in_build(monkeypatch, module):
    """Give the module's environments a cached build besides the host's, and return a file of that build."""

    def build(folder):
        os.utime(write_files(folder, {"tool": ""}), (0, 0))

    def with_the_build(*arguments):
        host = build_environment(*arguments)
        return replace(host, runtime=replace(host.runtime, folders=(*host.runtime.folders, built)))

    built, build_environment = built_once(os.urandom(8).hex(), build), module.build_environment
    monkeypatch.setattr(module, "build_environment", with_the_build)
    return built / "tool"
