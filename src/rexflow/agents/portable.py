"""Copies of this machine's programs that run in any Linux image: Python, bash and an agent's own.

A task's image may have no Python, an old C library, or musl. So each copy names its own copy of this
machine's dynamic loader, and that loader preloads copies of the libraries that the program needs. No variable
is involved, so the commands that an agent starts run on the image's own libraries.
"""

import json
import os
import re
import shutil
import stat
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from rexflow.agents.installation import AgentInstallation, InstalledFolder, installed_once
from rexflow.core.errors import InfrastructureError, NonRetryableError
from rexflow.sandboxes.launch import Mount
from rexflow.utils.digests import digest_of
from rexflow.utils.files import home_folder, remove_tree, scratch_folder

TOOLS = "/.rexflow/tools"
"""Short, since a path in it must fit where a loader has /etc/ld.so.preload."""
PYTHON_FOLDER = f"{TOOLS}/venv/bin"
BASH_FOLDER = f"{TOOLS}/shell"
# Agents end their own programs with `pkill -f python`, which must end neither them nor their relay.
RELAY_PYTHON = f"{TOOLS}/bin/relay"
_AGENT_PYTHON = f"{PYTHON_FOLDER}/agent"
_INSTALLATION = "/.rexflow/program"
_REVISION = 1  # raise it when the copies are made in another way
_PRELOAD_LIST = b"/etc/ld.so.preload"
_HEADER_BYTES = 64 * 1024
_LOADER = re.compile(rb"/[\w/.+-]*/ld-linux[\w.-]*(?=\0)")
_LIBRARY = re.compile(r"^\s*(\S+) => (/.+) \(0x\w+\)$", re.MULTILINE)
_OPENED_BY_LIBC = ("libgcc_s.so.1", "libnss_files.so.2")
_UNUSED = ("site-packages", "dist-packages", "test", "idlelib", "config-*", "*.opt-?.pyc", "_tkinter*")
_DESCRIBE = "import json, os, sys; print(json.dumps([sys._base_executable, os.path.dirname(os.__file__)]))"


@dataclass(frozen=True)
class PortableProgram:
    mounts: tuple[Mount, ...]
    executable: str
    """As `AgentContext.executable`."""
    folders: tuple[InstalledFolder, ...]


def make_portable(installation: AgentInstallation | None) -> PortableProgram:
    """Return what a container needs to run this agent. The copies are made once on each machine."""
    folder = installation.own.path if installation else None
    is_python = bool(folder and (folder / "pyvenv.cfg").exists())
    python = installation.executable if installation and is_python else Path(sys.executable)
    program = installation.executable.resolve() if installation and not is_python else None
    sources = {
        str(path): path.stat().st_mtime_ns
        for path in (python, program, folder and folder / "installed")
        if path
    }
    tools = (
        home_folder("agents").resolve() / f"portable-{digest_of(revision=_REVISION, sources=sources)[:16]}"
    )
    copies = installed_once(tools, lambda: _build(tools, python, program, folder))
    folders = (copies, installation.own) if installation else (copies,)
    mounts = [Mount(tools, TOOLS), *([Mount(folder, _INSTALLATION)] if folder else [])]
    if not (folder and program):
        return PortableProgram(tuple(mounts), _AGENT_PYTHON if is_python else "python", folders)
    executable = f"{_INSTALLATION}/{program.relative_to(folder)}"
    if (tools / "program").exists():  # in the original's place, where it finds its other files
        mounts.append(Mount(tools / "program", executable))
    return PortableProgram(tuple(mounts), executable, folders)


def _build(target: Path, python: Path, program: Path | None, installation: Path | None) -> None:
    try:
        with scratch_folder("portable") as scratch:
            tools = scratch / "tools"
            for name in ("bin", "lib", "shell", "venv/bin"):
                (tools / name).mkdir(parents=True)
            _copy_python(python, None if program else installation, tools)
            _copy_program(Path(shutil.which("bash") or "/bin/bash"), tools / "shell" / "bash", tools, "b")
            if program and _loader_of(program):
                _copy_program(program, tools / "program", tools, "a")
            for folder in filter(None, (tools, installation)):
                _make_readable(folder)
            remove_tree(partial := target.with_name(f".{target.name}.partial"))
            shutil.move(tools, partial)  # it may be on another disk
            partial.rename(target)
    except (OSError, subprocess.SubprocessError) as error:
        raise InfrastructureError(f"cannot copy the agent's programs to {target}: {error}") from error


def _copy_python(python: Path, venv: Path | None, tools: Path) -> None:
    described = subprocess.run([python, "-IS", "-c", _DESCRIBE], capture_output=True, check=True)
    executable, library = map(Path, json.loads(described.stdout))
    copy = tools / library.parent.name / library.name
    shutil.copytree(library, copy, ignore=shutil.ignore_patterns(*_UNUSED), ignore_dangling_symlinks=True)
    modules = [library / path.relative_to(copy) for path in copy.rglob("*.so")]
    modules += [path for path in venv.glob("lib/**/*.so") if path.is_file()] if venv else []
    _copy_program(executable.resolve(), tools / "bin" / "relay", tools, "p", modules, venv)
    (tools / "venv" / "pyvenv.cfg").write_text(f"home = {TOOLS}/bin\n")
    for name in ("agent", "python", "python3"):
        (tools / "venv" / "bin" / name).symlink_to(RELAY_PYTHON)
    for name in ("lib", "lib64") if venv else ():
        (tools / "venv" / name).symlink_to(f"{_INSTALLATION}/lib")


def _copy_program(
    source: Path,
    target: Path,
    tools: Path,
    letter: str,
    modules: Iterable[Path] = (),
    own: Path | None = None,
) -> None:
    """Copy a program, and the libraries from outside the folder `own` that it and its `modules` need."""
    shutil.copy(source, target)
    if not (loader := _loader_of(source)):
        return
    listed = subprocess.run(["ldd", source, *modules], capture_output=True, text=True, check=False).stdout
    libraries = {
        Path(name).name: Path(path)
        for name, path in reversed(_LIBRARY.findall(listed))
        if not (own and own in Path(path).resolve().parents) and "ld-linux" not in name
    }
    if libc := libraries.get("libc.so.6"):
        libraries |= {name: libc.with_name(name) for name in _OPENED_BY_LIBC if libc.with_name(name).exists()}
    for name, path in libraries.items():
        shutil.copyfile(path, tools / "lib" / name)
    (tools / letter).write_text("".join(f"{TOOLS}/lib/{name}\n" for name in sorted(libraries)))
    own_loader = Path(shutil.copy(os.fsdecode(loader), tools / f"{letter}.so"))
    _replace_path(own_loader, _PRELOAD_LIST, f"{TOOLS}/{letter}", own_loader.stat().st_size)
    _replace_path(target, loader, f"{TOOLS}/{letter}.so", _HEADER_BYTES)


def _loader_of(program: Path) -> bytes | None:
    """Return the path of the dynamic loader that a program names. A static one or a script has none."""
    with program.open("rb") as file:
        header = file.read(_HEADER_BYTES)
    found = _LOADER.search(header) if header.startswith(b"\x7fELF") else None
    return found[0] if found else None


def _replace_path(file: Path, old: bytes, new: str, within: int) -> None:
    file.chmod(0o755)
    with file.open("r+b") as content:
        if (place := content.read(within).find(old + b"\0")) < 0 or len(new) > len(old):
            raise NonRetryableError(
                "this worker's dynamic loader is not glibc's usual one, so an agent's program cannot be "
                "brought into a task's container. Use a worker with Debian, Ubuntu, RHEL or the like."
            )
        content.seek(place)
        content.write(new.encode().ljust(len(old), b"\0"))


def _make_readable(folder: Path) -> None:
    """Let every user read it, whatever the worker's umask. The home above it keeps the host's users out."""
    for path in (folder, *folder.rglob("*")):
        mode = path.lstat().st_mode
        if (wanted := mode | 0o044 | (0o011 if mode & stat.S_IXUSR else 0)) != mode:
            path.chmod(wanted)
