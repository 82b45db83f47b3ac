"""rexflow's own folder on this machine, and file operations that hold up under crashes."""

import atexit
import contextlib
import functools
import os
import shutil
import socket
import stat
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import psutil

from rexflow.core.errors import InputError, Problem
from rexflow.utils.locks import locked

# 2000-01-01, the time of every file in a codebase. ZIP, and so a wheel, holds no time before 1980.
FIXED_TIME_NS = 946_684_800 * 10**9
_ON_HOST = "-on-"
_PROCESS_TOKEN = uuid.uuid4().hex[:8]  # a process's id comes round again, as in each new container
_NETWORK_FILE_SYSTEMS = (
    *("afs", "beegfs", "ceph", "cifs", "gpfs", "lustre", "nfs", "nfs4", "panfs", "smb3", "wekafs"),
    *("fuse.ceph-fuse", "fuse.glusterfs", "fuse.juicefs", "fuse.sshfs"),
)
_path = functools.lru_cache(Path)  # the home is asked for some 40 times for each unit


def home() -> Path:
    if chosen := os.environ.get("REXFLOW_HOME"):
        return _path(chosen).expanduser().absolute()
    cache = os.environ.get("XDG_CACHE_HOME")
    return _path(cache, "rexflow") if cache else _path(Path.home(), ".cache", "rexflow")


def home_folder(name: str) -> Path:
    """A folder in the home, made on first use. The home is private: it holds patches and gold."""
    folder = _path(home(), name)
    try:
        if not folder.is_dir():
            folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.mkdir(exist_ok=True)
    except OSError as error:
        what = f"cannot make rexflow's own folder ({error.strerror})"
        raise InputError(Problem(str(folder), what, "Set REXFLOW_HOME to a writable folder.")) from error
    return folder


@functools.cache
def network_file_system(path: Path) -> str | None:
    """The type of the file system that the path is on, such as `nfs4`, if other machines may share it."""
    real = path.resolve()
    types = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    found = next((types[folder] for folder in (real, *real.parents) if folder in types), None)
    return found if found in _NETWORK_FILE_SYSTEMS else None


def looked_up_afresh(root: Path, name: str) -> Path:
    """A path under `root`, which is found even if another machine has only just written it.

    NFS remembers for up to a minute that a name was missing. Opening its folder has the server asked again.
    """
    path = root / name
    if network_file_system(root) and not path.exists():
        with contextlib.suppress(OSError):
            for folder in reversed(Path(name).parents):
                os.close(os.open(root / folder, os.O_RDONLY | os.O_DIRECTORY))
    return path


def machine_folder(name: str) -> Path:
    """A folder in the home for what no two machines may share, such as a SQLite database.

    In a home on a network file system, the first machine keeps the plain name with all that is in it, and
    each other machine gets a folder of its own.
    """
    folder, host = home_folder(name), socket.gethostname()
    if not network_file_system(folder):
        return folder
    with contextlib.suppress(FileExistsError):
        (folder / "machine").symlink_to(host)  # atomic, on NFS too
    return folder if (folder / "machine").readlink().name == host else home_folder(f"{name}-{host}")


def shared_home_note() -> str | None:
    if not (kind := network_file_system(home())):
        return None
    return (
        f"{home()} is on a network file system ({kind}), where workspaces are slow and each machine has a "
        "Prefect database of its own. If experiments run here, set REXFLOW_HOME to a local disk."
    )


@contextlib.contextmanager
def replacing(path: Path, *, durable: bool = False) -> Iterator[BinaryIO]:
    """Write `path` whole or not at all. The temporary name starts with a dot, which readers skip."""
    if not path.parent.is_dir():
        path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise


def set_time(path: Path | str, time_ns: int) -> None:
    """Set the time of a file, a folder or a link itself."""
    os.utime(path, ns=(time_ns, time_ns), follow_symlinks=False)


def remove_tree(folder: Path) -> None:
    """Delete a folder, even one whose owner has taken away their own permissions."""
    shutil.rmtree(folder, ignore_errors=True)
    if not folder.exists():
        return
    with contextlib.suppress(OSError):
        folder.chmod(stat.S_IRWXU)
    for parent, children, _ in os.walk(folder):
        for child in (Path(parent, name) for name in children):
            if not child.is_symlink():
                with contextlib.suppress(OSError):
                    child.chmod(stat.S_IRWXU)
    shutil.rmtree(folder, ignore_errors=True)


def move_aside(folder: Path, scratch: Path) -> None:
    """Leave it to be deleted with a scratch folder, so that nobody finds half of it, even after a kill."""
    try:
        folder.rename(scratch / "freed")
    except OSError:
        remove_tree(folder)


@contextlib.contextmanager
def scratch_folder(purpose: str) -> Iterator[Path]:
    """An empty folder on the home's disk. It is locked while in use, so that `gc` can tell orphans."""
    host = f"{_ON_HOST}{socket.gethostname()}" if network_file_system(home()) else ""
    folder = Path(
        tempfile.mkdtemp(host, f"{os.getpid()}-{_PROCESS_TOKEN}-{purpose}-", home_folder("scratch"))
    )
    _remove_at_exit(lock := lock_file(folder))
    with locked(lock, shared=True, wait=True, optional=True, flags=os.O_RDWR | os.O_CREAT):
        try:
            yield folder
        finally:
            remove_tree(folder)


@functools.cache
def _remove_at_exit(file: Path) -> None:
    @atexit.register
    def remove() -> None:
        with contextlib.suppress(OSError):
            file.unlink()


def is_another_machines(scratch: Path) -> bool:
    return scratch.name.partition(_ON_HOST)[2] not in ("", socket.gethostname())


def lock_file(folder: Path) -> Path:
    """The file to lock for a folder in the home. On NFS, a lock on a folder is seen by one machine only.

    All the scratch folders of one process have the same file, since making and deleting files is slow.
    """
    kind = folder.parent.name
    name = "-".join(folder.name.split("-")[:2]) if kind == "scratch" else folder.name
    return home_folder("locks") / f"held-{kind}-{name}"
