"""The bubblewrap sandbox: Linux namespaces around the host's system folders, with no engine and no root."""

import functools
import os
import platform
import re
import select
import shutil
import subprocess
from collections.abc import Iterator

from rexflow.sandboxes.gpus import device_nodes
from rexflow.sandboxes.launch import Launch
from rexflow.sandboxes.local import LocalSandbox, find_program
from rexflow.sandboxes.mounts import Bind, system_binds, system_links
from rexflow.sandboxes.plan import DEFAULT_PATH, DRIVER, HOSTNAME, LaunchPlan
from rexflow.sandboxes.supervision import process_ceiling

_NOT_INSTALLED = (
    "bubblewrap is not installed. Install it: `apt install bubblewrap` or `dnf install bubblewrap`."
)


class BubblewrapSandbox(LocalSandbox):
    kind = "bubblewrap"
    isolates = True
    needs_reaper = False

    def command(self, plan: LaunchPlan) -> list[str]:
        program = find_program("bwrap", _NOT_INSTALLED)
        return [program, *_isolation(program, plan.launch), *_file_system(program, plan), "bash", DRIVER]

    def variables(self, plan: LaunchPlan) -> dict[str, str]:
        return {"PATH": DEFAULT_PATH}

    def caps_processes(self) -> bool:
        return _user_namespace_caps_processes()

    def diagnose(self) -> str | None:
        if not shutil.which("bwrap"):
            return _NOT_INSTALLED
        if failure := self.trial_failure():
            return (
                f"bubblewrap does not work here: {failure.rstrip('. ')}. It needs user namespaces. "
                "On Ubuntu 24.04, give bwrap an AppArmor profile that allows `userns`."
            )
        return None


def bind_options(bind: Bind) -> list[str]:
    if layer := bind.overlay:
        lower = ["--overlay-src", str(layer.lower)]
        if bind.writable:
            return [*lower, "--overlay", str(layer.folder), str(layer.work), bind.target]
        return [*lower, "--overlay-src", str(layer.folder), "--ro-overlay", bind.target]
    return ["--bind" if bind.writable else "--ro-bind", str(bind.source), bind.target]


def _isolation(program: str, launch: Launch) -> Iterator[str]:
    yield from ("--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL")
    yield from ("--as-pid-1", "--hostname", HOSTNAME)
    if "--disable-userns" in _usage(program):
        yield from ("--unshare-user", "--disable-userns")
    if launch.network:
        yield "--share-net"


def _file_system(program: str, plan: LaunchPlan) -> Iterator[str]:
    launch = plan.launch
    for name, target in system_links().items():
        yield from ("--symlink", target, f"/{name}")
    yield from ("--proc", "/proc", "--dev", "/dev")
    if launch.limits.memory_bytes and "--size" in _usage(program):
        yield from ("--size", str(launch.limits.memory_bytes))  # no process's resident size counts it
    yield from ("--tmpfs", "/dev/shm")
    for node in device_nodes(launch.devices):
        yield from ("--dev-bind", str(node), str(node))
    count = launch.limits.processes
    ceiling = process_ceiling(count) if count and _user_namespace_caps_processes() else None
    binds = plan.unwritten(plan.without_engine(), max_processes=ceiling)
    mounted = tuple(f"{bind.target.rstrip('/')}/" for bind in binds)
    for bind in binds:
        # A mount is slow. A copy is as good in the root, which is thrown away and ends up read-only.
        if not bind.target.startswith(mounted) and (descriptor := _open_small_file(bind)) is not None:
            plan.descriptors.append(descriptor)
            yield from ("--file", str(descriptor), bind.target)
        else:
            yield from bind_options(bind.written())
    yield from ("--remount-ro", "/dev", "--remount-ro", "/")


def _open_small_file(bind: Bind) -> int | None:
    """Open one of the host's settings, or a pipe with a file that is made for the run. None for any other."""
    if bind.content is None:
        return os.open(bind.source, os.O_RDONLY) if bind is _setting_files().get(bind.target) else None
    if len(bind.content) > select.PIPE_BUF:  # nobody reads yet, and a pipe need hold no more
        return None
    reading, writing = os.pipe()
    os.write(writing, bind.content)
    os.close(writing)
    return reading


@functools.cache
def _setting_files() -> dict[str, Bind]:
    files = (bind for bind in system_binds() if bind.source.is_file())
    return {bind.target: bind for bind in files if os.access(bind.source, os.R_OK)}


def _user_namespace_caps_processes() -> bool:
    """Since Linux 5.14 RLIMIT_NPROC counts each user namespace apart. It never holds for root."""
    version = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    return os.getuid() != 0 and version >= (5, 14)


@functools.cache
def _usage(program: str) -> str:
    return subprocess.run([program, "--help"], capture_output=True, text=True, check=False).stdout
