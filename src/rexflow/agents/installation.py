"""Installs each version of an agent's program on first use, into a folder of its own in rexflow's home."""

import contextlib
import os
import re
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from uv import find_uv_bin

from rexflow.agents.base import NodePackage, PythonPackages
from rexflow.core.errors import AgentUnusableError, InfrastructureError
from rexflow.environments.contents import first_lost, list_contents
from rexflow.sandboxes.host import interpreter_folders
from rexflow.utils.files import home_folder, remove_tree, replacing
from rexflow.utils.indexes import uv_index_variables
from rexflow.utils.text import printable

_WHOLE = "installed"
"""Written last. It lists the contents, or is empty if release 0.1.0 wrote it."""
_INSTALL_SECONDS = 1800
_NO_SUCH_VERSION = re.compile(r"No solution found|Failed to parse|ETARGET|EINVALIDTAGNAME")


@dataclass(frozen=True)
class InstalledFolder:
    path: Path
    made_ns: int

    def raise_if_damaged(self) -> None:
        """Raise if it has lost a file since it was found whole, even if it has been installed again."""
        marker = self.path / _WHOLE
        if first_lost(marker) or marker.stat().st_mtime_ns != self.made_ns:
            raise InfrastructureError(
                f"{self.path} lost files while the agent ran, as happens when a disk is purged. "
                "It will be installed again."
            )


@dataclass(frozen=True)
class AgentInstallation:
    executable: Path
    folders: tuple[Path, ...]
    """What a sandbox must show for the program to run."""
    own: InstalledFolder


def install(kind: str, package: PythonPackages | NodePackage, version: str) -> AgentInstallation:
    # The real path, since that is where a sandbox shows it and a virtual environment cannot be moved.
    folder = home_folder("agents").resolve() / f"{kind}-{version}"

    def build() -> None:
        folder.mkdir()
        if isinstance(package, NodePackage):
            _install_with_npm(package, version, folder)
        else:
            _install_with_uv(package, version, folder)

    own = installed_once(folder, build, is_usable=lambda: _locate(package, folder) is not None)
    if (found := _locate(package, folder)) is None:
        raise AgentUnusableError(f"{kind} {version} has no program for this machine. Choose another version.")
    return AgentInstallation(*found, own)


def installed_once(
    folder: Path, build: Callable[[], None], is_usable: Callable[[], bool] = lambda: True
) -> InstalledFolder:
    """Call `build` to make the folder, unless this machine has it with all its files."""
    marker = folder / _WHOLE
    with FileLock(folder.with_name(f".{folder.name}.lock")):
        if marker.exists() and not marker.stat().st_size:
            _mark_as_whole(folder)
        if first_lost(marker) or not is_usable():
            remove_tree(folder)
            try:
                build()
            except BaseException:
                remove_tree(folder)
                raise
            _mark_as_whole(folder)
        os.utime(folder)  # tells `gc` that it is in use
        return InstalledFolder(folder, marker.stat().st_mtime_ns)


def _mark_as_whole(folder: Path) -> None:
    contents = list_contents(folder)
    with replacing(folder / _WHOLE) as marker:
        marker.write(contents)


def _locate(package: PythonPackages | NodePackage, folder: Path) -> tuple[Path, tuple[Path, ...]] | None:
    """The executable, and the folders that it needs."""
    if isinstance(package, PythonPackages):
        python = folder / "bin" / "python"
        return (python, (folder, *interpreter_folders(python))) if python.exists() else None
    found = (path for name in package.executables for path in sorted(folder.glob(f"node_modules/{name}")))
    return next(((path, (folder,)) for path in found), None)


def _install_with_npm(source: NodePackage, version: str, folder: Path) -> None:
    if shutil.which("npm") is None:
        raise AgentUnusableError(f"{source.name} is installed with npm. Install Node.js 20 on the workers.")
    quiet = ("--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier")
    _run(folder, "npm", "install", "--prefix", folder, *quiet, f"{source.name}@{version}")


def _install_with_uv(source: PythonPackages, version: str, folder: Path) -> None:
    """Install into a new virtual environment. A program's own requirements let in releases that crash it, so
    uv starts from the lock file, and changes only what another version of the program rules out."""
    wanted, lock = folder / "wanted.txt", folder / "lock.txt"
    wanted.write_text("".join(f"{name}=={version}\n" for name in source.names))
    _run(folder, find_python(source.python, folder), "-I", "-m", "venv", "--without-pip", folder)
    uv, python = find_uv_bin(), ("--python", folder / "bin" / "python")
    resolve = (uv, "pip", "compile", *python, "--no-header", "--output-file", lock, wanted)
    try:
        # As constraints first, since uv looks for a version that it merely prefers in one index alone.
        _run(folder, *resolve, *(("--constraints", source.lock) if source.lock else ()))
    except AgentUnusableError:
        if not source.lock:
            raise
        shutil.copyfile(source.lock, lock)
        _run(folder, *resolve)
    # Sandboxes show the folder read-only, so bytecode that is not made now is made at every start.
    _run(folder, uv, "pip", "sync", *python, "--compile-bytecode", lock)


def find_python(release: str, folder: Path) -> Path:
    """Return a Python of that release: one that uv finds, else pyenv's, else one that uv downloads."""
    find = (find_uv_bin(), "python", "find", "--system", "--no-project", release)
    with contextlib.suppress(InfrastructureError):
        return Path(_run(folder, *find).strip()).resolve()
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    if found := sorted(pyenv.glob(f"versions/{release}.*/bin/python{release}")):
        return found[-1].resolve()
    _run(folder, find_uv_bin(), "python", "install", "--no-bin", release)
    return Path(_run(folder, *find).strip()).resolve()


def _run(folder: Path, *command: str | Path) -> str:
    what = f"cannot install {folder.name}"
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            env={**os.environ, **uv_index_variables()},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_INSTALL_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InfrastructureError(f"{what}: {error}") from error
    if done.returncode == 0:
        return done.stdout
    said = printable(done.stderr).strip()[-1000:]
    if _NO_SUCH_VERSION.search(done.stderr):
        raise AgentUnusableError(f"{what}. Check the agent's version.\n{said}")
    raise InfrastructureError(f"{what}:\n{said}")
