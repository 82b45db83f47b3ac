"""The base of the sandboxes that are children of the worker: bubblewrap, Apptainer and `process`."""

import contextlib
import os
import re
import selectors
import shutil
import subprocess
import sys
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import psutil

from rexflow.core.errors import NonRetryableError
from rexflow.sandboxes.base import Sandbox
from rexflow.sandboxes.cgroups import Cgroup, open_cgroup, usable_parents
from rexflow.sandboxes.launch import Control, Exit, Launch, Limit, Limits, OutputSink
from rexflow.sandboxes.plan import DEFAULT_PATH, LaunchPlan, open_plan, setting_up
from rexflow.sandboxes.supervision import TICK_SECONDS, supervise

_AT_REST = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
_SETTLE_SECONDS = 2
_CHUNK_BYTES = 64 * 1024
REAPER = [
    sys.executable,
    "-IS",
    str(Path(__file__).with_name("reaper.py")),
    str(Path(psutil.__file__).parents[1]),
]


class LocalSandbox(Sandbox):
    """A sandbox that one command starts. A subclass writes `command` and `diagnose`.

    This class keeps the limits, pauses and stops the run, and ends every process that it leaves.
    """

    limits_remedy = (
        "Start rexflow with `systemd-run --user --scope -p Delegate=yes`, or use --sandbox docker."
    )
    needs_reaper = True
    """False if the command ends all that it started when the thread that started it dies."""

    @abstractmethod
    def command(self, plan: LaunchPlan) -> list[str]:
        """Return the command line that has bash run the plan's script in the sandbox."""

    def variables(self, plan: LaunchPlan) -> dict[str, str]:
        """Return the environment of that command. It gets none of the worker's."""
        return {"PATH": os.pathsep.join([DEFAULT_PATH, *os.get_exec_path()])}

    def caps_processes(self) -> bool:
        """Whether the kernel limits its processes even without a cgroup."""
        return False

    def unenforced(self, limits: Limits) -> list[str]:
        sentences, lack = [], f"The {self.kind} sandbox has no cgroup here"
        if limits.cpus and "cpu" not in usable_parents():
            sentences.append(f"{lack}, so it cannot limit CPUs.")
        if limits.processes and "pids" not in usable_parents() and not self.caps_processes():
            sentences.append(
                f"{lack}, so it counts processes only a few times a second: a fork bomb can get ahead of it."
            )
        return sentences

    def run(self, launch: Launch, output: OutputSink, control: Control | None = None) -> Exit:
        if launch.runtime.image and not self.image_format:
            remedy = "Use --sandbox docker or apptainer."
            raise NonRetryableError(f"the {self.kind} sandbox runs no images. {remedy}")
        with open_plan(launch, self.abilities) as plan:
            with setting_up():
                command = self.command(plan)
            return supervise(lambda: self._start(command, plan), plan, output, control)

    @contextlib.contextmanager
    def _start(self, command: list[str], plan: LaunchPlan) -> Iterator["LocalRun"]:
        with contextlib.ExitStack() as stack:
            with setting_up():
                group = stack.enter_context(open_cgroup(plan.launch.limits))
                child = subprocess.Popen(
                    (REAPER if self.needs_reaper else []) + group.entering(command),
                    env=self.variables(plan),
                    cwd="/",
                    stdin=subprocess.PIPE if self.needs_reaper else subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    start_new_session=True,
                    pass_fds=plan.descriptors,
                )
            stack.enter_context(child)
            plan.close_descriptors()
            run = LocalRun(child, group)
            stack.callback(run.kill)
            yield run


def find_program(name: str, if_missing: str) -> str:
    if not (program := shutil.which(name)):
        raise NonRetryableError(if_missing)
    return program


class ProcessTree:
    def __init__(self, root: int) -> None:
        self._root = psutil.Process(root)
        self._frozen: list[psutil.Process] = []

    def members(self) -> list[psutil.Process]:
        """List the root's descendants, parents before their children."""
        try:
            return self._root.children(recursive=True)
        except psutil.Error:
            return []

    def threads(self) -> int:
        return _total(psutil.Process.num_threads, self.members())

    def holds_more_than(self, size: int) -> bool:
        members = self.members()
        # Resident sizes are cheap but too high: they count a shared page in every process, and mapped files.
        return _total(_resident, members) > size and _total(_own_share, members) > size

    def freeze(self) -> None:
        """Stop every process. Parents stop first and go on last, so that no shell sees its job stop."""
        deadline = time.monotonic() + _SETTLE_SECONDS
        quiet_looks = 0
        while quiet_looks < 2:  # a child born just before its parent stopped shows only at the next look
            moving = [member for member in self.members() if _is_moving(member)]
            for member in moving:
                with contextlib.suppress(psutil.Error):
                    member.suspend()
            fresh = [member for member in moving if member not in self._frozen]
            self._frozen += fresh
            # Those that wait in the kernel for longer than this stop as they come out.
            settled = not moving or (not fresh and time.monotonic() > deadline)
            quiet_looks = quiet_looks + 1 if settled else 0

    def thaw(self) -> None:
        while self._frozen:
            with contextlib.suppress(psutil.Error):
                self._frozen.pop().resume()


def _is_moving(member: psutil.Process) -> bool:
    try:
        return member.status() not in _AT_REST
    except psutil.Error:
        return False


def _total(measure: Callable[[psutil.Process], int], members: Iterable[psutil.Process]) -> int:
    total = 0
    for member in members:
        with contextlib.suppress(psutil.Error):
            total += measure(member)
    return total


def _resident(member: psutil.Process) -> int:
    return member.memory_info().rss


def _own_share(member: psutil.Process) -> int:
    with contextlib.suppress(OSError):
        rollup = Path(f"/proc/{member.pid}/smaps_rollup").read_text()
        if sizes := re.findall(r"^Pss_(?:Anon|Shmem): +(\d+) kB", rollup, re.MULTILINE):
            return 1024 * sum(map(int, sizes))
    return _resident(member)


class LocalRun:
    def __init__(self, child: subprocess.Popen[bytes], group: Cgroup) -> None:
        self._child = child
        self._group = group
        self._tree = ProcessTree(child.pid)
        self._pipes = selectors.PollSelector()
        for pipe, stream in ((child.stdout, "stdout"), (child.stderr, "stderr")):
            assert pipe is not None
            self._pipes.register(pipe, selectors.EVENT_READ, stream)

    def pump(self, output: OutputSink) -> int | None:
        if not self._pipes.get_map():
            return self._child.wait()  # it holds both pipes to its last moment
        code = self._child.poll()
        ready = self._pipes.select(TICK_SECONDS)
        for key, _ in ready:
            if chunk := os.read(key.fd, _CHUNK_BYTES):
                output(key.data, chunk)
            else:
                self._pipes.unregister(key.fileobj)
        return None if ready else code

    def kill(self) -> None:
        if self._child.poll() is not None:
            return
        if self._child.stdin:
            self._child.stdin.close()
        elif members := self._tree.members():
            # The first process of a PID namespace takes the rest along, and only then is reported dead.
            with contextlib.suppress(psutil.Error):
                members[0].kill()
        else:
            self._child.kill()

    def freeze(self) -> None:
        self._tree.freeze()

    def thaw(self) -> None:
        self._tree.thaw()

    def breach(self) -> Limit | None:
        if limit := self._group.breach():
            return limit
        if self._child.returncode is not None:
            return None
        size, count = self._group.limits.memory_bytes, self._group.limits.processes
        if size and "memory" not in self._group.folders and self._tree.holds_more_than(size):
            return "memory"
        if count and "pids" not in self._group.folders and self._tree.threads() > count:
            return "processes"
        return None

    def memory_is_accounted(self) -> bool:
        return "memory" in self._group.folders
