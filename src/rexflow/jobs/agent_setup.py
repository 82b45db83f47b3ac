"""Makes an agent's sandbox and workspace ready, for a task whose answer is a patch to its codebase."""

import contextlib
import glob
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from rexflow.agents.base import Invocation
from rexflow.agents.installation import AgentInstallation
from rexflow.agents.prompts import INSTRUCTIONS, write_prompt
from rexflow.environments.build import build_environment
from rexflow.environments.cache import raise_if_damaged
from rexflow.environments.context import BuildContext
from rexflow.environments.copies import PatchedImage, patch_copies
from rexflow.environments.installation import install_for_agent
from rexflow.environments.resolved import Environment, ResolvedEnvironment
from rexflow.jobs.agent_run import AgentWork, may_execute
from rexflow.jobs.experiment import fetch_assets, hidden_folders, limits_of
from rexflow.jobs.machine_checks import InputWatch
from rexflow.pool.job import Lease
from rexflow.sandboxes.base import Sandbox
from rexflow.sandboxes.host import host_runtime
from rexflow.sandboxes.launch import Launch, Limits, Mount, Runtime
from rexflow.sandboxes.registry import get_sandbox
from rexflow.suite.task import Task
from rexflow.utils.files import remove_tree
from rexflow.utils.git import isolated_git


@dataclass(frozen=True)
class AgentSetup:
    """All that a worker has made ready for an agent's attempt."""

    sandbox: Sandbox
    runtime: Runtime
    invocation: Invocation
    assets: tuple[Mount, ...]
    mounts: tuple[Mount, ...]
    hidden: tuple[Path, ...]
    limits: Limits
    """Never on time: the attempt has a clock of its own, which leaves the provider's stalls out."""
    could_execute: bool
    prompt: str
    environment: Environment | None = None
    """The task's, for an agent that may execute."""
    installed: tuple[str, ...] = ()
    """The files that the environment put in the agent's folder, which are no part of its patch."""
    program: AgentInstallation | None = None

    @property
    def not_the_answer(self) -> tuple[str, ...]:
        """Patterns of what lies in the agent's folder, but stays out of its patch."""
        ours = (INSTRUCTIONS, *self.invocation.leftovers, *(asset.target for asset in self.assets))
        return (*ours, *map(glob.escape, self.installed))

    def launch(self, stage: Path, lease: Lease) -> Launch:
        return Launch(
            commands=[self.invocation.command],
            workspace=stage,
            runtime=self.runtime,
            limits=self.limits,
            mounts=(*self.mounts, *self.assets),
            variables=self.invocation.variables,
            devices=lease.devices,
            hidden=self.hidden,
        )

    @contextlib.contextmanager
    def kept_whole(self, task: Task) -> Iterator[None]:
        """Raise if the agent's assets, environment or program lose a file in the block."""
        shown = zip(self.assets, task.assets, strict=False)  # none, unless the agent may execute
        assets = InputWatch({mount.source: asset.tree for mount, asset in shown})
        yield
        assets.raise_if_changed(may_grow=True)
        raise_if_damaged(self.runtime.folders)
        if self.program:
            self.program.own.raise_if_damaged()


def set_up_agent(work: AgentWork, task: Task, resolved: ResolvedEnvironment, instructions: str) -> AgentSetup:
    """Fetch the files, install the program and build the environment. A second call finds them all cached."""
    store, spec, installed = work.store, work.spec, work.install()
    executes = may_execute(spec, task)
    environment = build_environment(store, task, resolved) if executes else None
    image = (
        patch_copies(BuildContext(store, task), environment) if environment else PatchedImage(host_runtime())
    )
    budget = task.spec.score.budget if task.spec.score else None
    seconds = budget or spec.time_limit
    prompt = write_prompt(spec.prompt, instructions, seconds, executes=executes, open_ended=bool(budget))
    executable = str(installed.executable) if installed else "python"
    invocation = work.invocation(work.context(executable, prompt, executes, seconds))
    folders = (*image.runtime.folders, *(installed.folders if installed else ()), *invocation.folders)
    variables = {"PYTHONUNBUFFERED": "1", **(task.spec.execution.env if executes else {})}
    if budget:
        variables["REXFLOW_BUDGET_SECONDS"] = f"{budget:.0f}"
    mounts, hidden = work.own_folder(hidden_folders(store, task))
    return AgentSetup(
        sandbox=get_sandbox(resolved.sandbox),
        runtime=replace(image.runtime, folders=folders),
        invocation=replace(invocation, variables={**variables, **invocation.variables}),
        assets=(*fetch_assets(store, task), *image.assets) if executes else (),
        mounts=mounts,
        hidden=hidden,
        limits=replace(limits_of(task.spec.execution), seconds=None) if executes else Limits(),
        could_execute=executes or work.kind.needs_shell,
        prompt=prompt,
        environment=environment,
        installed=image.links,
        program=installed,
    )


@contextlib.contextmanager
def with_codebase_installed(setup: AgentSetup, stage: Path, lease: Lease) -> Iterator[AgentSetup]:
    """For an agent that may execute, install the codebase's own packages from the folder that it edits."""
    if not setup.environment:
        yield setup
        return
    launch = replace(setup.launch(stage, lease), commands=(), mounts=setup.assets)
    with install_for_agent(setup.sandbox, launch, setup.environment, lease.cancelled) as (runtime, files):
        yield replace(setup, runtime=runtime, installed=(*setup.installed, *files))


def make_agent_workspace(codebase: Path, instructions: str, stage: Path) -> None:
    shutil.copytree(codebase, stage, symlinks=True)
    # The codebase may have a file of that name, with every hint in it, or a link.
    own = stage / INSTRUCTIONS
    if own.is_dir() and not own.is_symlink():
        remove_tree(own)
    own.unlink(missing_ok=True)
    own.write_text(instructions, encoding="utf-8")
    git = isolated_git(stage)
    git.init("--quiet", "--initial-branch=main", "--template=")
    # Agents commit, and git refuses to without a name.
    for name, value in {"user.name": "agent", "user.email": "agent@localhost", "gc.auto": "0"}.items():
        git.config(name, value)
    git.add("--all", "--force")
    git.commit("--quiet", "--message", "The codebase")
