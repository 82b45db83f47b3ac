"""An evaluation's journal. Each entry is a file that is written once, so that writers need no lock."""

import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from enum import StrEnum
from functools import cache
from typing import Annotated, Literal, Self

from pydantic import Field, TypeAdapter, ValidationError

from rexflow.core.errors import InputError, Problem
from rexflow.core.outcomes import Outcome
from rexflow.core.records import Record, now
from rexflow.evaluation.plan import Plan
from rexflow.evaluation.units import Attempt, Unit
from rexflow.store import Store, layout
from rexflow.store.manifests import Application, Execution, Generation, MetricResult, Placement
from rexflow.utils.settings_files import nearest

_PARALLEL_REMOTE_READS = 16


class Step(StrEnum):
    """The steps from which a unit can be rerun, in their order."""

    GENERATE = "generate"
    APPLY = "apply"
    EXECUTE = "execute"
    COMPARE = "compare"

    @classmethod
    def named(cls, name: str) -> Self:
        if name not in tuple(cls):
            raise InputError(
                Problem(name, "is not a step to rerun from", nearest(name, (step.value for step in cls)))
            )
        return cls(name)


class AttemptRecord(Record):
    """An attempt's patch, and what applying it did."""

    entry: Literal["attempt"] = "attempt"
    attempt: Attempt
    generation: Generation
    application: Application


class ControlRecord(Record):
    """The run of gold that a unit's failure called for, kept so that its cost is counted."""

    execution: str
    evaluation: str
    """The evaluation that paid for it."""
    placement: Placement

    @classmethod
    def of(cls, execution: Execution) -> Self:
        return cls(execution=execution.key, evaluation=execution.evaluation, placement=execution.placement)


class UnitRecord(Record):
    """One result of a unit. A rerun or a regrade adds another."""

    entry: Literal["unit"] = "unit"
    unit: Unit
    take: int
    at: datetime = Field(default_factory=now)
    evidence: str
    """A digest of what was asked, short of grading. The record is out of date once that changes."""
    task_version: str
    gold_version: str
    outcome: Outcome
    cause: str | None = None
    detail: str | None = None
    patch: str | None = None
    execution: str | None = None
    reused: bool | None = None
    placement: Placement | None = None
    """Of the execution; or, with no verdict, of the fault, as far as that is known."""
    metrics: tuple[MetricResult, ...] = ()
    file_recall: float | None = None
    raw_score: float | None = None
    score: float | None = None
    flags: tuple[str, ...] = ()
    control: ControlRecord | None = None
    compare_revision: int = 1
    """Of the readers that graded the execution. `regrade` reads again what earlier ones have read."""


class Retake(Record):
    """Units rerun on purpose, each with the number of its new take."""

    entry: Literal["retake"] = "retake"
    step: Step
    takes: tuple[tuple[Unit, int], ...]


class Overruling(Record):
    """Voids what a patch achieved in a unit, however often it is executed or graded again."""

    entry: Literal["overruling"] = "overruling"
    unit: Unit
    patch: str
    reason: str
    withdrawn: bool = False
    at: datetime = Field(default_factory=now)


class Cancellation(Record):
    """Asks the processes that are working on the evaluation to stop."""

    entry: Literal["cancellation"] = "cancellation"


JournalEntry = Annotated[
    Plan | AttemptRecord | UnitRecord | Retake | Overruling | Cancellation, Field(discriminator="entry")
]


class Journal:
    """Reads and appends an evaluation's entries. Their names start with their time, and so sort.

    Any number of threads may append while one reads.
    """

    def __init__(self, store: Store, evaluation: str) -> None:
        self._store = store
        self._folder = layout.journal(evaluation)
        self._seen: set[str] = set()
        self._latest_ns = 0
        self._lock = threading.Lock()

    def append(self, entry: JournalEntry) -> str:
        with self._lock:
            # A clock that is behind must not sort an entry before those that it follows from.
            self._latest_ns = written_ns = max(time.time_ns(), self._latest_ns + 1)
        name = f"{written_ns:020d}-{entry.entry}-{uuid.uuid4().hex[:8]}.json"
        self._seen.add(name)  # first, so that `unread` never gives it too
        try:
            self._store.write(f"{self._folder}/{name}", entry.model_dump_json(exclude_none=True).encode())
        except BaseException:
            self._seen.discard(name)  # it may have been written all the same
            raise
        return name

    def unread(self) -> list[tuple[str, JournalEntry]]:
        names = [
            name for name in self._store.names(self._folder) if name not in self._seen and _is_entry(name)
        ]
        if self._store.folder:
            entries = [self._read(name) for name in names]
        else:
            with ThreadPoolExecutor(_PARALLEL_REMOTE_READS) as threads:
                entries = list(threads.map(self._read, names))
        self._seen.update(names)
        with self._lock:
            self._latest_ns = max([self._latest_ns, *(int(name[:20]) for name in names)])
        return list(zip(names, entries, strict=True))

    def _read(self, name: str) -> JournalEntry:
        path = f"{self._folder}/{name}"
        try:
            return _entries().validate_json(self._store.read(path))
        except ValidationError as error:
            what = f"is damaged, or from a later release ({error.errors()[0]['msg']})"
            remedy = "Upgrade rexflow, restore the file, or move it away and resume the evaluation."
            raise InputError(Problem(self._store.locate(path), what, remedy)) from None


def written_at(name: str) -> datetime:
    return datetime.fromtimestamp(int(name[:20]) / 1e9, UTC)


def _is_entry(name: str) -> bool:
    return name[:20].isdigit() and name.endswith(".json")


@cache
def _entries() -> TypeAdapter[JournalEntry]:
    return TypeAdapter(JournalEntry)
