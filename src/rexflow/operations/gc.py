"""`rexflow gc`: what may be freed in this machine's home and in a store."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path

import psutil

from rexflow.core.records import now
from rexflow.environments.gc import stale_environments
from rexflow.evaluation.state import Evaluation
from rexflow.grading.outputs import links_of
from rexflow.sandboxes.holds import unless_held
from rexflow.sandboxes.layers import walk
from rexflow.store import Store, layout
from rexflow.store.manifests import Execution
from rexflow.store.trees import hashes_file
from rexflow.suite.metrics import MetricSpec
from rexflow.suite.task import Task
from rexflow.utils.files import home, is_another_machines, lock_file, move_aside, scratch_folder
from rexflow.utils.text import counted

_TIME_TO_LOCK = timedelta(minutes=1)
_LONGEST_RUN = timedelta(days=14)
"""Some shared file systems keep each machine's locks to itself, so only its age shows a workspace unused."""
_FILES = {"steps": "Prefect's cache of release 0.1.0's steps", "cluster/logs": "logs of a cluster's old jobs"}
_CACHES = {"trees": "copy of a codebase or asset", "agents": "installed agent"}


@dataclass(frozen=True)
class Garbage:
    description: str
    size: int
    free: Callable[[], bool]
    """False, with nothing removed, if it has come into use since it was listed."""


def machine_garbage(unused_since: datetime) -> Iterator[Garbage]:
    """What may be freed in this machine's home. Results that wait for their store are never among it."""
    for folder in sorted((home() / "scratch").glob("*/")):
        before = (
            now() - _LONGEST_RUN if is_another_machines(folder) else max(unused_since, now() - _TIME_TO_LOCK)
        )
        yield from _if_idle(folder, "abandoned workspace", before)
    for cache, kind in _CACHES.items():
        for folder in sorted((home() / cache).glob("*/")):
            yield from _if_idle(folder, kind, unused_since)
    for environment in stale_environments(unused_since):
        yield Garbage(environment.description, environment.size, environment.free)
    for name, kind in _FILES.items():
        if files := [path for path in (home() / name).glob("*") if _is_older(path, unused_since)]:
            yield Garbage(kind, _size(files), partial(_unlink, files))


def _if_idle(folder: Path, kind: str, unused_since: datetime) -> Iterator[Garbage]:
    with _idle(folder, unused_since) as idle:
        if not idle:
            return
    size = 512 * sum(status.st_blocks for _, status in walk(folder))
    yield Garbage(f"{kind} {folder.name[:24]}", size, partial(_free, folder, unused_since))


@contextlib.contextmanager
def _idle(folder: Path, unused_since: datetime) -> Iterator[bool]:
    with unless_held(folder) as unheld:
        yield unheld and _is_older(folder, unused_since)


def _free(folder: Path, unused_since: datetime) -> bool:
    with scratch_folder("freed") as scratch, _idle(folder, unused_since) as idle:
        if idle:
            move_aside(folder, scratch)
            hashes_file(folder).unlink(missing_ok=True)
            # A cache's entry may come back, and a living process locks the same file for its next folder.
            if folder.parent.name == "scratch" and not _has_living_owner(folder):
                lock_file(folder).unlink(missing_ok=True)
        return idle


def _has_living_owner(scratch: Path) -> bool:
    owner = scratch.name.partition("-")[0]
    return owner.isdecimal() and psutil.pid_exists(int(owner))


def _is_older(path: Path, time: datetime) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return path.stat().st_mtime < time.timestamp()
    return False


def _size(files: list[Path]) -> int:
    return 512 * sum(path.stat().st_blocks for path in files)


def _unlink(files: list[Path]) -> bool:
    for path in files:
        path.unlink(missing_ok=True)
    return True


def store_garbage(store: Store, finished_before: datetime) -> Iterator[Garbage]:
    """The outputs that no rule in the store reads. Any evaluation's rules count, since runs are shared."""
    tasks = {
        name: [planned.task for planned in Evaluation(store, name).planned_tasks()]
        for name in store.names(layout.EVALUATIONS)
    }
    rules = _file_rules(task for each in tasks.values() for task in each)
    # A live task has no rules. Its outputs hold its rewards, and all that is left of its agent's work.
    evaluations = {name for name, each in tasks.items() if not any(task.live for task in each)}
    for key in store.names(layout.EXECUTIONS):
        execution = Execution.find(store, key)
        # Without the evaluation that paid for it, nothing says which of its files matter.
        if not execution or execution.evaluation not in evaluations:
            continue
        if execution.placement.finished_at < finished_before and (unread := _unread(store, execution, rules)):
            description = (
                f"{counted(len(unread), 'output')} of {execution.evaluation}: {execution.requested_by}"
            )
            yield Garbage(description, sum(unread.values()), partial(_remove, store, list(unread)))


def _file_rules(tasks: Iterable[Task]) -> list[MetricSpec]:
    rules = {rule.model_dump_json(): rule for task in tasks for rule in task.spec.metrics}
    return [rule for rule in rules.values() if rule.file_patterns]


def _unread(store: Store, execution: Execution, rules: Sequence[MetricSpec]) -> dict[str, int]:
    files, links = {output.path for output in execution.outputs if output.stored}, links_of(execution)
    linked = {file for rule in rules for file in rule.reads_through(links, files).values()}
    paths = {
        layout.execution_output(execution.key, file)
        for file in files - linked
        if not any(rule.reads(file) for rule in rules)
    }
    present = store.sizes(layout.execution_output(execution.key, "")) if paths else {}
    return {path: size for path, size in present.items() if path in paths}


def _remove(store: Store, paths: Sequence[str]) -> bool:
    for path in paths:
        store.remove(path)
    return True
