"""The generate step on a worker: run an agent, judge how it ended, and store its patch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rexflow.agents.spec import AgentSpec
from rexflow.core.records import now
from rexflow.core.resources import ResourceRequest
from rexflow.environments.resolved import ResolvedEnvironment
from rexflow.grading.scores import reading_version
from rexflow.jobs.agent_run import AgentRun, AgentWork, may_execute
from rexflow.jobs.agent_setup import AgentSetup, make_agent_workspace, set_up_agent, with_codebase_installed
from rexflow.jobs.artifacts import Snapshot, take_snapshot
from rexflow.jobs.experiment import placement_of
from rexflow.jobs.machine_checks import fetched_whole
from rexflow.jobs.score import Scorer, ScoringConfig, best_artifacts
from rexflow.pool.job import Lease
from rexflow.sandboxes.cuda_check import require_cuda
from rexflow.store.manifests import Generation
from rexflow.store.store import Store
from rexflow.store.transfer import fetch
from rexflow.store.trees import Tree
from rexflow.suite.instructions import Hints, cut_to_level
from rexflow.suite.task import Task
from rexflow.utils.files import scratch_folder
from rexflow.utils.retries import with_retries


@dataclass(frozen=True)
class GenerationJob:
    """One attempt of an agent at a task, as the pool runs it."""

    store: Store
    key: str
    task: Task
    hints: Hints
    spec: AgentSpec
    folder: Tree | None
    resolved: ResolvedEnvironment
    api_key: Callable[[], str] | None = None
    """Called on the worker. Without it, the key comes from the worker's environment."""
    scoring: ScoringConfig | None = None
    """For an open-ended task."""
    plugin: str | None = None
    """The plug-in's version that `key` stands for."""

    def resources(self) -> ResourceRequest:
        plugins = (*self.resolved.plugins, *self._work.plugins)
        if not may_execute(self.spec, self.task):
            return ResourceRequest(light=True, plugins=plugins, longest_seconds=self._seconds)
        wanted = self.task.spec.execution
        return ResourceRequest(
            wanted.gpus,
            wanted.gpu_model,
            wanted.cpus,
            wanted.memory,
            expected_seconds=self._seconds,
            plugins=plugins,
            gpu_memory_bytes=wanted.gpu_memory,
            longest_seconds=self._seconds + (wanted.timeout if self.scoring else 0),
            may_overrun=bool(self.scoring),
        )

    def prepare(self) -> None:
        if not self._work.outbox.has_result():
            self._work.model_access()  # a missing key is told before a long installation
            fetch(self.store, self.task.codebase)
            self._set_up()

    def run(self, lease: Lease) -> Generation:
        return self._work.deliver(partial(self._generate, lease), lease)

    @property
    def _work(self) -> AgentWork:
        return AgentWork(self.store, self.key, self.spec, self.folder, self.api_key, self.plugin)

    @property
    def _seconds(self) -> float:
        return self.task.spec.score.budget if self.task.spec.score else self.spec.time_limit

    @property
    def _instructions(self) -> str:
        return cut_to_level(self.task.instructions, Hints(self.hints))

    def _set_up(self) -> AgentSetup:
        return set_up_agent(self._work, self.task, self.resolved, self._instructions)

    def _generate(self, lease: Lease) -> None:
        setup = self._set_up()
        with scratch_folder("agent") as scratch:
            stage, kept = scratch / "stage", scratch / "artifacts"
            with self._work.running(lease) as run:
                with fetched_whole(self.store, self.task.codebase) as codebase:
                    make_agent_workspace(codebase, self._instructions, stage)
                kept.mkdir()
                with with_codebase_installed(setup, stage, lease) as setup:
                    generation, patch = self._attempt(run, setup, stage, kept, lease)
            self._work.outbox.put(generation, {path.name: path for path in kept.iterdir()}, patch=patch)

    def _attempt(
        self, run: AgentRun, setup: AgentSetup, stage: Path, kept: Path, lease: Lease
    ) -> tuple[Generation, bytes]:
        """Run the agent, and return its manifest and its patch. The artifacts to store are left in `kept`."""
        spec, launch, started_at = self.task.spec, setup.launch(stage, lease), now()

        def snapshot() -> Snapshot:
            with fetched_whole(self.store, self.task.codebase) as codebase:  # hours may have passed
                return take_snapshot(spec, codebase, stage, setup.not_the_answer, kept)

        require_cuda(setup.sandbox, launch, lease)
        scoring = None
        if spec.score and self.scoring and may_execute(self.spec, self.task):
            scorer = Scorer(self.store, self.task, self.resolved, self.scoring, lease, kept)
            scoring = scorer.scoring(spec.score, run.control, snapshot)
        with setup.kept_whole(self.task):
            run.run(setup.sandbox.run, launch, self._seconds, scoring, lambda: bool(snapshot().patch))
        placement = placement_of(setup.sandbox, lease, started_at)
        lease.release()
        last = with_retries(snapshot, lease.cancelled)
        best = best_artifacts(run.scores, spec.score) if spec.score else ()
        facts = {
            "left_out": last.left_out,
            "artifacts": tuple(dict.fromkeys((*best, *last.artifacts))),
            "scores_version": reading_version(spec, self.scoring.gold) if self.scoring else None,
        }
        generation = run.generation(placement, last.patch, setup.prompt, setup.could_execute)
        return generation.model_copy(update=facts), last.patch
