"""The Apptainer sandbox, for clusters that run images but no engine."""

import csv
import io
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from rexflow.sandboxes.apptainer_session import open_session
from rexflow.sandboxes.bubblewrap import bind_options
from rexflow.sandboxes.gpus import apptainer_gpus, has_gpus
from rexflow.sandboxes.launch import Launch
from rexflow.sandboxes.layers import Layer
from rexflow.sandboxes.live.plan import SessionPlan
from rexflow.sandboxes.local import LocalSandbox, find_program
from rexflow.sandboxes.mounts import Bind, kernel_binds, system_links
from rexflow.sandboxes.plan import DEFAULT_PATH, DRIVER, HOSTNAME, IMAGE_WRITES, LaunchPlan, name_lookup
from rexflow.sandboxes.session import SandboxSession, SessionConfig

_NOT_INSTALLED = "Apptainer is not on PATH. Install it (conda-forge has it), or load your cluster's module."
# With none of these can it undo a read-only mount, or reach a device.
_ROOTS_CAPABILITIES = "CHOWN,DAC_OVERRIDE,FOWNER,FSETID,KILL,NET_BIND_SERVICE,SETGID,SETUID"


class ApptainerSandbox(LocalSandbox):
    kind = "apptainer"
    isolates = True
    image_format = "file"
    features = frozenset({"sessions", "a network allowlist", "a change of network"})

    def open(self, config: SessionConfig) -> AbstractContextManager[SandboxSession]:
        return open_session(config, lambda plan: (_session_command(plan), _variables(plan.scratch)))

    def command(self, plan: LaunchPlan) -> list[str]:
        return _command(find_program("apptainer", _NOT_INSTALLED), plan)

    def variables(self, plan: LaunchPlan) -> dict[str, str]:
        return _variables(plan.scratch)

    def diagnose(self) -> str | None:
        if not shutil.which("apptainer"):
            return _NOT_INSTALLED
        if failure := self.trial_failure():
            return (
                f"Apptainer does not work here: {failure.rstrip('. ')}. "
                "It needs user namespaces, or an installation with setuid."
            )
        return None


def _variables(scratch: Path) -> dict[str, str]:
    """Return Apptainer's own variables. The user's APPTAINER_BIND and the like do not reach it."""
    helpers = Path(find_program("apptainer", _NOT_INSTALLED)).resolve().parent
    return {
        "PATH": os.pathsep.join([str(helpers), DEFAULT_PATH, *os.get_exec_path()]),
        "APPTAINER_CONFIGDIR": str(scratch / "apptainer"),
        "APPTAINER_TMPDIR": str(scratch),
    }


def _session_command(plan: SessionPlan) -> list[str]:
    launch = replace(plan.launch, network=False)
    command = [find_program("apptainer", _NOT_INSTALLED), "--quiet", "exec", *_isolation(launch)]
    if os.getuid():  # with further ids, root could make files that the worker cannot delete
        command += ["--fakeroot", "--ignore-subuid", "--ignore-fakeroot-command"]
    (writes := plan.scratch / IMAGE_WRITES).mkdir()
    command += ["--add-caps", _ROOTS_CAPABILITIES, "--overlay", str(writes)]
    names = [replace(bind.written(), writable=True) for bind in name_lookup(launch, plan.scratch)]
    for bind in [*kernel_binds(gpus=has_gpus(launch)), *names, *plan.binds]:
        command += ["--mount", _mount(bind.source, bind)]
    return [*command, plan.config.image]


def _command(program: str, plan: LaunchPlan) -> list[str]:
    launch = plan.launch
    command = [program, "--quiet", "exec", *_isolation(launch)]
    if launch.runtime.writable_image:
        folder = plan.scratch / IMAGE_WRITES
        # With setuid, only root may lay a folder over an image. The others get a small layer in memory.
        on_disk = not _uses_setuid(program) and not set(str(folder)) & set(",:")
        command += ["--overlay", str(folder)] if on_disk else ["--writable-tmpfs"]
    overlays: list[str] = []
    binds = plan.isolated(plan.without_engine(), other_gpus_absent=False)
    for number, bind in enumerate(binds):
        source = bind.source
        if bind.overlay:
            source = plan.scratch / f"overlay-{number}"
            source.mkdir()
            overlays += bind_options(Bind(bind.source, str(source), bind.writable, bind.layer))
        command += ["--mount", _mount(source, bind)]
    command += [launch.runtime.image or str(_empty_image(plan.scratch, binds)), "bash", DRIVER]
    if not overlays:
        return command
    # Apptainer lays an overlay only over a whole image, so bubblewrap mounts ours around it.
    return [shutil.which("bwrap") or "bwrap", "--dev-bind", "/", "/", *overlays, *command]


def _uses_setuid(program: str) -> bool:
    starter = Path(program).resolve().parents[1] / "libexec/apptainer/bin/starter-suid"
    return os.getuid() != 0 and starter.exists() and bool(starter.stat().st_mode & stat.S_ISUID)


def _isolation(launch: Launch) -> Iterator[str]:
    yield from ("--containall", "--no-init", "--no-eval", "--no-privs", "--pwd", "/", "--hostname", HOSTNAME)
    yield from ("--no-mount", "home,cwd,tmp,sys,hostfs,bind-paths")
    if not launch.network:
        yield from ("--net", "--network", "none")
    yield from apptainer_gpus(launch)


def _mount(source: Path, bind: Bind) -> str:
    line = io.StringIO()
    fields = ["type=bind", f"source={source}", f"destination={bind.target}"]
    csv.writer(line, lineterminator="").writerow(fields if bind.writable else [*fields, "ro"])
    return line.getvalue()


def _empty_image(scratch: Path, binds: list[Bind]) -> Path:
    """A folder of links and mount points, for a run on the host's system folders."""
    image = Layer(scratch / "image")
    image.folder.mkdir()
    for name in ("dev", "proc", "sys"):
        image.make_folder(name)
    for bind in binds:
        image.make_mount_point(bind.target.lstrip("/"), folder=bind.source.is_dir())
    for name, target in system_links().items():
        image.vacate(name).symlink_to(target)
    return image.folder
