"""Turns a `Launch` into what a sandbox needs to start it: a script, and the mounts around it."""

import contextlib
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from rexflow.core.errors import InfrastructureError
from rexflow.sandboxes.driver import driver_script
from rexflow.sandboxes.gpus import gpu_variables, has_gpus, with_toolkit
from rexflow.sandboxes.holds import holding
from rexflow.sandboxes.launch import STAGE, Launch
from rexflow.sandboxes.layers import Layer
from rexflow.sandboxes.mounts import Bind, arrange, is_system_folder, kernel_binds, system_binds
from rexflow.sandboxes.workspace import Abilities, LayeredWorkspace
from rexflow.utils.files import home, scratch_folder

DRIVER = "/.rexflow/start.sh"
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
HOSTNAME = "sandbox"
IMAGE_WRITES = "image-writes"
_USER = "rexflow"
_HOME = f"/home/{_USER}"


@dataclass(frozen=True)
class LaunchPlan:
    """A launch that is ready to start, with a scratch folder that lasts as long as the run."""

    launch: Launch
    stage: LayeredWorkspace
    scratch: Path
    cleanup: contextlib.ExitStack
    """Closed when the run has ended."""
    descriptors: list[int] = field(default_factory=list)
    """Open files that the sandbox's command inherits. They are closed once it has started."""

    @property
    def writable_folders(self) -> list[Path]:
        """What the disk limit counts."""
        layers = [layer.folder for layer in self.stage.layers().values()]
        own = [self.scratch / name for name in ("home", "tmp", IMAGE_WRITES)]
        return [*layers, *own, *self.launch.runtime.writable]

    @property
    def home(self) -> str:
        return self.launch.runtime.home or _HOME

    def isolated(
        self, extra: Iterable[Bind] = (), *, other_gpus_absent: bool = True, max_processes: int | None = None
    ) -> list[Bind]:
        """Write the script for a sandbox that mounts, and return the mounts in order. It is at `DRIVER`."""
        binds = self.unwritten(extra, other_gpus_absent=other_gpus_absent, max_processes=max_processes)
        return [bind.written() for bind in binds]

    def unwritten(
        self, extra: Iterable[Bind] = (), *, other_gpus_absent: bool = True, max_processes: int | None = None
    ) -> list[Bind]:
        """Like `isolated`, but the script and the other files that are made for the run stay in memory."""
        launch = self.launch
        places = {mount.variable: mount.target for mount in launch.mounts if mount.variable}
        gpus = gpu_variables(launch, others_absent=other_gpus_absent)
        script = self._driver(STAGE, {"HOME": self.home, "TMPDIR": "/tmp"}, places, gpus, max_processes)
        binds = [
            *(() if launch.runtime.image else system_binds()),
            *self._own_binds(),
            *extra,
            *(
                _bind(folder, str(folder))
                for folder in launch.runtime.folders
                if not is_system_folder(folder)
            ),
            *(_bind(folder, str(folder), writable=True) for folder in launch.runtime.writable),
            *(_bind(m.source, m.target, m.writable) for m in launch.mounts if m.target.startswith("/")),
            *self.stage.binds(),
            script,
        ]
        return arrange(binds, private_folders(launch), self.scratch)

    def without_engine(self) -> Iterator[Bind]:
        """What Docker's engine provides by itself: name lookup, and a kernel that cannot be changed."""
        yield from kernel_binds(gpus=has_gpus(self.launch))
        yield from name_lookup(self.launch, self.scratch)

    def in_place(self) -> Path:
        """Write the script for a sandbox that cannot mount, and return it."""
        mounts = self.launch.mounts
        sources = {mount: mount.source.resolve(strict=True) for mount in mounts}
        places = {mount.variable: str(source) for mount, source in sources.items() if mount.variable}
        folders = {"HOME": str(self.scratch / "home"), "TMPDIR": str(self._short_path() / "tmp")}
        gpus = gpu_variables(self.launch, others_absent=False)
        return self._driver(str(self.stage.root.folder), folders, places, gpus, None).written().source

    def close_descriptors(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.pop())

    def _short_path(self) -> Path:
        """A link to the scratch folder. Programs put sockets in TMPDIR, whose paths hold only 107 bytes."""
        link = Path("/tmp", f"rexflow-{uuid.uuid4().hex[:12]}")
        try:
            link.symlink_to(self.scratch)
        except OSError:
            return self.scratch
        self.cleanup.callback(link.unlink, missing_ok=True)
        return link

    def _driver(
        self,
        stage: str,
        folders: Mapping[str, str],
        places: Mapping[str, str],
        gpus: Mapping[str, str],
        max_processes: int | None,
    ) -> Bind:
        launch = self.launch
        variables = {
            **({} if launch.runtime.image else {"LANG": "C.UTF-8"}),
            "USER": _USER,
            "LOGNAME": _USER,
            **folders,
            **launch.runtime.variables,
            **launch.variables,
            **places,
            **{asset.variable: f"{stage}/{asset.target}" for asset in self.stage.assets if asset.variable},
            "STAGE": stage,
            **gpus,
        }
        text = driver_script(launch.commands, stage, variables, launch.runtime.path, max_processes)
        setup = "".join(f"{{ {line}; }} || exit 1\n" for line in launch.runtime.setup)
        return Bind(self.scratch / "start.sh", DRIVER, content=os.fsencode(setup + text))

    def _own_binds(self) -> Iterator[Bind]:
        for name, target in (("home", _HOME), ("tmp", "/tmp")):
            yield Bind(self.scratch / name, target, writable=True, layer=Layer(self.scratch / name))
        # Libraries look the user up, and fail when there is none.
        user, group = os.getuid(), os.getgid()
        files = {
            "passwd": f"{_USER}:x:{user}:{group}::{self.home}:/bin/bash\n",
            "group": f"{_USER}:x:{group}:\n",
        }
        for name, content in files.items():
            yield Bind(self.scratch / name, f"/etc/{name}", content=os.fsencode(content))


@contextlib.contextmanager
def open_plan(launch: Launch, abilities: Abilities) -> Iterator[LaunchPlan]:
    with scratch_folder("run") as scratch, contextlib.ExitStack() as stack:
        scratch = scratch.resolve()
        with setting_up():
            stack.enter_context(holding(shown_folders(launch)))
            for name in ("home", "tmp", *([IMAGE_WRITES] if launch.runtime.writable_image else [])):
                (scratch / name).mkdir()
            stage = _stage_of(launch, scratch, abilities)
            stage.add_assets(mount for mount in launch.mounts if not mount.target.startswith("/"))
        plan = LaunchPlan(with_toolkit(launch), stage, scratch, stack)
        stack.callback(plan.close_descriptors)
        yield plan


@contextlib.contextmanager
def setting_up() -> Iterator[None]:
    """Turn an `OSError` into an `InfrastructureError`: before the commands start, it is not their fault."""
    try:
        yield
    except OSError as error:
        raise InfrastructureError(f"cannot set up the sandbox: {error}") from error


def name_lookup(launch: Launch, scratch: Path) -> Iterator[Bind]:
    files = {"hosts": f"127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n".encode(), "resolv.conf": b""}
    for name, content in files.items():
        on_host = Path("/etc", name)
        shared = on_host.read_bytes() if launch.network and on_host.exists() else b""
        yield Bind(scratch / name, str(on_host), content=content + shared)


def private_folders(launch: Launch) -> list[Path]:
    # The bundled suite's gold lies inside the installed package, and so under the interpreter's prefix.
    return [*launch.hidden, home(), Path(__file__).parents[1] / "examples"]


def shown_folders(launch: Launch) -> Iterator[Path]:
    yield from launch.runtime.folders
    yield from (mount.source for mount in launch.mounts)
    if (image := launch.runtime.image) and image.startswith("/"):
        yield Path(image)


def _stage_of(launch: Launch, scratch: Path, abilities: Abilities) -> LayeredWorkspace:
    if isinstance(launch.workspace, Path):
        return LayeredWorkspace(
            Layer(launch.workspace.resolve(strict=True)), scratch, abilities, borrowed=True
        )
    if not isinstance(launch.workspace, LayeredWorkspace):
        raise TypeError("a workspace is a folder, or comes from Sandbox.workspace")
    return launch.workspace


def _bind(source: Path, target: str, writable: bool = False) -> Bind:
    return Bind(source.resolve(strict=True), target, writable)
