"""Runs an agent inside a task's own container, whatever software that has, as `AgentRun` runs it anywhere."""

import contextlib
import shlex
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from rexflow.agents.portable import BASH_FOLDER, PYTHON_FOLDER, RELAY_PYTHON, make_portable
from rexflow.agents.prompts import INSTRUCTIONS, describe_tools, write_prompt
from rexflow.core.errors import CancelledError, NonRetryableError
from rexflow.gateway.sandbox_relay import PYTHON_VARIABLE
from rexflow.jobs.agent_run import AgentRun, AgentWork
from rexflow.jobs.score_log import Scoring
from rexflow.pool.job import Lease
from rexflow.sandboxes.launch import Control, Exit, Launch, Mount, OutputSink, Runtime
from rexflow.sandboxes.session import SandboxSession, SessionLostError
from rexflow.store.manifests import Generation, Placement, ScoreEntry
from rexflow.trajectories.conversion import Conversion
from rexflow.utils.files import replacing
from rexflow.utils.text import printable

_EXCHANGE = "/.rexflow/attempt"
_TRIAL_SECONDS = 300
# For sh. Ours come last on PATH, so they serve only where the image has none.
_PRELUDE = """\
export PATH="$PATH:{path}" STAGE="$PWD"
export NO_PROXY="127.0.0.1${{NO_PROXY:+,$NO_PROXY}}" no_proxy="127.0.0.1${{no_proxy:+,$no_proxy}}"
[ -w "$HOME" ] || export HOME="$(mktemp -d)"
export SHELL="$(command -v bash)"
exec bash {script}"""
_UNCHANGED = 3
# Our own start makes a folder in /tmp, and an overlay then changes the ctime of the folders above it.
_FIND_CHANGE = f"""\
import os, sys
since = float(sys.argv[1])
for parent, folders, names in os.walk("/"):
    if parent == "/":
        folders[:] = set(folders) - {{"proc", "sys", "dev", ".rexflow"}}
    for name in names if parent.startswith("/tmp") else [".", *names]:
        try:
            facts = os.lstat(os.path.join(parent, name))
            if facts.st_ctime > since and (name != "." or facts.st_mtime > since):
                sys.exit(0)
        except OSError:
            pass
sys.exit({_UNCHANGED})"""


class Turn(NamedTuple):
    """How one start of an agent's program ended."""

    exit: Exit
    timed_out: bool = False
    last_message: str | None = None
    """The last text that its model wrote."""


@dataclass(frozen=True)
class LiveAgent(AgentWork):
    def prepare(self) -> None:
        if not self.outbox.has_result():
            self.model_access()  # a missing key is told before a long installation
            make_portable(self.install())
            self.own_folder(())

    @contextlib.contextmanager
    def attempt(self, lease: Lease, hidden: Sequence[Path] = ()) -> Iterator["LiveAttempt"]:
        """Begin a try of the attempt. `hidden` are the host's folders that the agent must not see."""
        # The GPUs are probed only once the session has closed, since its services would pass for a fault.
        with self.running(replace(lease, check_devices=lambda: None)) as run:
            yield LiveAttempt(self, run, lease, hidden)


class LiveAttempt:
    """One try of an attempt, in a session that was opened with its `mounts` and `hidden`."""

    def __init__(self, work: AgentWork, run: AgentRun, lease: Lease, hidden: Sequence[Path]) -> None:
        self._work, self._run, self._lease = work, run, lease
        self._program = make_portable(work.install())
        self._prompts: list[str] = []
        self._began = 0.0
        self._could_execute = work.kind.needs_shell
        own, self.hidden = work.own_folder(hidden)
        context = work.context(self._program.executable, "", True, work.spec.time_limit)
        shown = (Mount(folder, str(folder)) for folder in work.invocation(context).folders)
        self.mounts = (*self._program.mounts, Mount(run.folder, _EXCHANGE), *own, *shown)

    @property
    def scores(self) -> Sequence[ScoreEntry]:
        return self._run.scores

    @property
    def is_spent(self) -> bool:
        """Whether the attempt has met its limit on calls or cost."""
        return self._run.tracker.limit_reached is not None

    def add_score(self, entry: ScoreEntry) -> None:
        self._run.add_score(entry)

    def run(
        self,
        session: SandboxSession,
        instruction: str,
        *,
        seconds: float | None = None,
        user: str | None = None,
        cwd: str | None = None,
        variables: Mapping[str, str] | None = None,
        scoring: Scoring | None = None,
        mcp_servers: Sequence[Mapping[str, Any]] = (),
        skills: str | None = None,
    ) -> Turn:
        """Have the agent work on the instruction, and return if it is to be graded. Others' faults raise.

        The gateway and `score` are closed on return. Services that the agent started go on running.
        """
        if self.is_spent:
            return Turn(Exit(None, stopped=True))
        work, run = self._work, self._run
        if not self._prompts:
            self._began = time.time()
            self._require_start(session, user=user, cwd=cwd, env=variables)
        seconds, executes = seconds or work.spec.time_limit, work.kind.runs_commands
        taken = [server for server in mcp_servers if server["transport"] in work.kind.mcp_transports]
        instruction += describe_tools([server for server in mcp_servers if server not in taken], skills)
        file = self._share(INSTRUCTIONS, instruction)
        prompt = write_prompt(
            work.spec.prompt,
            instruction,
            seconds,
            executes=executes,
            open_ended=bool(scoring),
            file_in_container=file,
        )
        context = work.context(self._program.executable, prompt, executes, seconds)
        invocation = work.invocation(
            replace(context, instructions_file=file, in_container=True, mcp_servers=taken)
        )
        ours = {"REXFLOW_INSTRUCTIONS": file, PYTHON_VARIABLE: RELAY_PYTHON}
        if scoring:
            ours["REXFLOW_BUDGET_SECONDS"] = f"{seconds:.0f}"
        self._prompts.append(prompt)
        self._could_execute |= executes

        def start(launch: Launch, output: OutputSink, control: Control) -> Exit:
            return session.exec(
                self._command(launch),
                user=user,
                cwd=cwd,
                env=self._variables(launch),
                output=output,
                control=control,
            )

        logged = run.call_log.stat().st_size if run.call_log.exists() else 0
        settings = {**(variables or {}), **invocation.variables, **ours}
        launch = Launch([invocation.command], run.folder, Runtime(), variables=settings)
        ending = run.run(start, launch, seconds, scoring, lambda: self._has_edited(session))
        for folder in self._program.folders:
            folder.raise_if_damaged()
        if invocation.leftovers:  # they are patterns, for the shell to expand
            session.exec(
                f"rm -rf -- {' '.join(invocation.leftovers)}", user=user, cwd=cwd, timeout=_TRIAL_SECONDS
            )
        return Turn(ending, run.ran_out_of_time, _last_message(run.call_log, logged))

    def generation(self, placement: Placement, patch: bytes = b"") -> Generation:
        return self._run.generation(placement, patch, next(iter(self._prompts), None), self._could_execute)

    def _has_edited(self, session: SandboxSession) -> bool:
        """Whether a file in the container has changed since the agent's first start."""
        command = shlex.join([RELAY_PYTHON, "-IS", "-c", _FIND_CHANGE, str(self._began)])
        return session.exec(command, user="0", cwd="/", timeout=_TRIAL_SECONDS).code != _UNCHANGED

    def _require_start(self, session: SandboxSession, **place: Any) -> None:
        """Refuse a container in which no agent could start as that user in that folder, so none is blamed."""
        said, control = bytearray(), Control(self._lease.cancelled)
        trial = f"{RELAY_PYTHON} -IS -c 'import socket; print(socket.AF_UNIX.name)'"
        try:
            ending = session.exec(
                trial,
                timeout=_TRIAL_SECONDS,
                output=lambda _, chunk: said.extend(chunk),
                control=control,
                **place,
            )
        except SessionLostError as error:
            raise NonRetryableError(f"no agent can start in this task's container: {error}") from error
        if ending.stopped:
            raise CancelledError("the attempt was cancelled")
        if b"AF_UNIX\n" not in said:
            reason = printable(said[-600:].decode(errors="replace")).strip() or ending
            raise NonRetryableError(
                f"no agent can run in this task's container, since the worker's programs do not start there "
                f"({reason}). Check the image's LD_ variables and its memory limit, and that rexflow's home "
                "is not on a disk that is mounted noexec."
            )

    def _command(self, launch: Launch) -> str:
        # A built-in agent is given no Python, or it might write for one that the verifier lacks.
        path = BASH_FOLDER if self._work.kind.package else f"{BASH_FOLDER}:{PYTHON_FOLDER}"
        return _PRELUDE.format(path=path, script=shlex.quote(self._share("start.sh", launch.commands[0])))

    def _variables(self, launch: Launch) -> dict[str, str]:
        """The launch's mounts lie in the folder that the session already shows."""
        places = {
            mount.variable: f"{_EXCHANGE}/{mount.source.name}" for mount in launch.mounts if mount.variable
        }
        return {**launch.variables, **places}

    def _share(self, name: str, text: str) -> str:
        """Write a file that every user in the container can read, and return its path there."""
        with replacing(self._run.folder / name) as file:
            file.write(text.encode(errors="replace"))
        (self._run.folder / name).chmod(0o644)
        return f"{_EXCHANGE}/{name}"


def _last_message(call_log: Path, start: int) -> str | None:
    if not call_log.exists():
        return None
    with call_log.open("rb") as lines:
        lines.seek(start)
        steps = Conversion(lines).steps
    return next((step.message for step in reversed(steps) if step.source == "agent" and step.message), None)
