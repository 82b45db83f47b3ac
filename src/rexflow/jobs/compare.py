"""Running a private grading script in a sandbox of its own."""

import shlex
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from rexflow.core.errors import CancelledError, NonRetryableError
from rexflow.environments.build import build_environment
from rexflow.environments.cache import raise_if_damaged
from rexflow.environments.resolved import ResolvedEnvironment
from rexflow.grading.outputs import missing, require_intact, stored_as
from rexflow.grading.readers.script import ScriptRequest, ScriptResult
from rexflow.jobs.machine_checks import fetched_whole
from rexflow.pool.job import Lease
from rexflow.sandboxes.launch import Control, Launch, Limits, Mount, Stream
from rexflow.sandboxes.registry import get_sandbox
from rexflow.store import layout
from rexflow.store.manifests import Checksum
from rexflow.store.store import Store
from rexflow.store.transfer import fetch
from rexflow.store.trees import hash_file
from rexflow.utils.digests import digest_of
from rexflow.utils.files import scratch_folder
from rexflow.utils.text import decode

_KEPT_BYTES = 1024**2

# The script's folder is the experiment's work, so nothing relative may stay on a search path.
_ONLY_ABSOLUTE_PATHS = r"""
absolute() {
    local IFS=: kept= part
    for part in $1; do [[ $part != /* ]] || kept+=:$part; done
    echo "${kept#:}"
}
export PATH=$(absolute "$PATH") LD_LIBRARY_PATH=$(absolute "$LD_LIBRARY_PATH")
export PYTHONPATH=$(absolute "${script%/*}:$PYTHONPATH")
"""


@dataclass(frozen=True)
class ScriptJob:
    store: Store
    request: ScriptRequest
    resolved: ResolvedEnvironment

    @property
    def key(self) -> str:
        return digest_of(
            script=self.request.key, environment=self.resolved.digest, sandbox=self.resolved.versioned_sandbox
        )

    def prepare(self) -> None:
        fetch(self.store, self.request.scripts)
        build_environment(self.store, self.request.task, self.resolved)

    def run(self, lease: Lease) -> ScriptResult:
        printed: dict[Stream, bytearray] = {"stdout": bytearray(), "stderr": bytearray()}

        def keep_the_end(stream: Stream, chunk: bytes) -> None:
            printed[stream] += chunk
            del printed[stream][:-_KEPT_BYTES]

        with (
            scratch_folder("script") as scratch,
            fetched_whole(self.store, self.request.scripts, may_grow=True) as gold,
        ):
            launch = self._launch(scratch, gold)
            ended = get_sandbox(self.resolved.sandbox).run(launch, keep_the_end, Control(lease.cancelled))
        if ended.stopped:
            raise CancelledError("the grading script was stopped")
        raise_if_damaged(launch.runtime.folders)
        return ScriptResult(
            exit_code=None if ended.limit else ended.code,
            limit=ended.limit,
            stdout=decode(bytes(printed["stdout"])),
            stderr=decode(bytes(printed["stderr"])),
        )

    def _launch(self, scratch: Path, gold: Path) -> Launch:
        task = self.request.task
        script = PurePosixPath(self.request.script).relative_to("gold")
        if not (gold / script).is_file():
            raise NonRetryableError(
                f"{task.name}: {self.request.script} is missing. Add it, or correct task.toml."
            )
        # The stage stays empty: an editable install of the codebase would import whatever lay there.
        (scratch / "stage").mkdir()
        self._download(scratch / "outputs")
        return Launch(
            commands=[_command(script)],
            workspace=scratch / "stage",
            runtime=build_environment(self.store, task, self.resolved).runtime,
            limits=Limits(seconds=self.request.seconds, memory_bytes=task.spec.execution.memory),
            mounts=[
                Mount(gold, "/gold", variable="GOLD"),
                Mount(scratch / "outputs", "/outputs", writable=True, variable="OUTPUTS"),
            ],
            variables={"PYTHONSAFEPATH": "1", "PYTHONDONTWRITEBYTECODE": "1", "PYTHONHASHSEED": "0"},
            hidden=[*map(Path, task.private_folders), *filter(None, [self.store.folder])],
        )

    def _download(self, folder: Path) -> None:
        execution = self.request.execution
        wanted: dict[str, tuple[str, Checksum | None]] = {
            output.path: stored_as(execution, output) for output in self.request.files
        }
        if self.request.with_stdout:
            wanted["stdout.txt"] = layout.execution_stdout(execution), self.request.stdout
        folder.mkdir()
        for path, (stored, expected) in wanted.items():
            try:
                self.store.download(stored, folder / path)
            except FileNotFoundError:
                raise missing(execution, path) from None
            found = Checksum(size=(folder / path).stat().st_size, digest=hash_file(folder / path))
            require_intact(self.store, stored, expected, found)


def _command(script: PurePosixPath) -> str:
    # Bash exits 2 on a syntax error, which would be taken for the script's refusal of the outputs.
    by_suffix = {".py": 'exec python "$script"', ".sh": 'bash -n "$script" || exit 1\nexec bash "$script"'}
    start = by_suffix.get(script.suffix, 'exec "$script"')
    return f'script="$GOLD"/{shlex.quote(str(script))}{_ONLY_ABSOLUTE_PATHS}cd "$OUTPUTS" || exit 1\n{start}'
