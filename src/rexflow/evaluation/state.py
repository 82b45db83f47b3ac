"""The state of an evaluation, rebuilt by replaying its journal."""

import bisect
import copy
import threading
from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime
from typing import Self

from rexflow import keys
from rexflow.core.errors import InputError, Problem
from rexflow.core.outcomes import Outcome
from rexflow.core.records import now
from rexflow.evaluation.journal import (
    AttemptRecord,
    Journal,
    JournalEntry,
    Overruling,
    Retake,
    Step,
    UnitRecord,
    written_at,
)
from rexflow.evaluation.plan import Plan, PlannedAttempt, PlannedTask
from rexflow.evaluation.units import Attempt, Unit
from rexflow.grading.scores import reading_version
from rexflow.store import Store, layout
from rexflow.utils.digests import digest_of
from rexflow.utils.settings_files import nearest


class Evaluation:
    """An evaluation's plans and results. Thread-safe; `refresh` reads what other processes have written."""

    def __init__(self, store: Store, name: str) -> None:
        self.store = store
        self.name = name
        self.created_at: datetime = now()
        self.series: str | None = None
        self.planned_attempts: dict[Attempt, PlannedAttempt] = {}
        self.entries = 0
        self.cancellations = 0
        self._journal = Journal(store, name)
        self._lock = threading.RLock()
        """Never held while the store is asked, or each unit would wait for the others' writes."""
        self._refreshing = threading.Lock()
        self._plans: list[tuple[str, Plan]] = []
        self._attempts: dict[Attempt, list[AttemptRecord]] = defaultdict(list)
        self._records: dict[Unit, list[UnitRecord]] = defaultdict(list)
        self._takes: dict[Unit | Attempt, dict[int, Step]] = defaultdict(dict)
        self._overrulings: dict[tuple[Unit, str], Overruling] = {}
        self._input_digests: dict[Attempt, str] = {}
        self.refresh()

    @classmethod
    def open(cls, store: Store, name: str) -> Self:
        store.check()
        known = store.names(layout.EVALUATIONS)
        if name not in known or not (evaluation := cls(store, name)).planned_attempts:
            others = set(known) - {name}
            remedy = nearest(name, others) if others else "It holds none: name the store with --results."
            raise InputError(Problem(store.url, f"has no evaluation {name!r}", remedy))
        return evaluation

    def refresh(self) -> None:
        with self._refreshing:
            unread = self._journal.unread()
            with self._lock:
                for name, entry in unread:
                    self._fold(name, entry)

    def append(self, entry: JournalEntry) -> None:
        name = self._journal.append(entry)
        with self._lock:
            self._fold(name, entry)

    def pinned(self, changes: Iterable[PlannedAttempt] = ()) -> Self:
        """Return a view to read from, which sees later results but no later plan or rerun.

        Work that is under way is thus recorded under the plan with which it began.
        """
        with self._lock:
            view = copy.copy(self)
            view.planned_attempts = self.planned_attempts | {each.attempt: each for each in changes}
            view._takes, view._input_digests = dict(self._takes), {}
            return view

    def planned_tasks(self) -> list[PlannedTask]:
        """Every version of its tasks that the evaluation has had."""
        return [planned_task for _, plan in self._plans for planned_task in plan.tasks]

    def units(self) -> list[Unit]:
        return sorted(unit for planned in self.planned_attempts.values() for unit in planned.units)

    def take(self, unit: Unit) -> int:
        return max(self._takes.get(unit, ()), default=0)

    def rerun_salt(self, unit: Unit | Attempt, step: Step) -> tuple[object, ...] | None:
        """Return what makes the step's key this unit's alone, once the step has been rerun on purpose."""
        order = list(Step)
        redone = [
            take
            for take, start in self._takes.get(unit, {}).items()
            if order.index(start) <= order.index(step)
        ]
        return (self.name, *unit, max(redone)) if redone else None

    def generation_key(self, planned: PlannedAttempt) -> str:
        spec, folder, attempt = planned.agent.spec, planned.agent.folder, planned.attempt
        if spec is None:
            return keys.given_patch_key(planned.config.patch or "")
        return planned.config.generation or keys.generation_key(
            planned.task,
            attempt.hints,
            owner=self.rerun_salt(attempt, Step.GENERATE) or (self.name, *attempt, 0),
            agent=spec.answer_settings() | ({"plugin": plugin} if (plugin := planned.agent.plugin) else {}),
            folder=folder.digest if folder else None,
            executes=spec.allow_execution or planned.task.spec.score is not None,
        )

    def input_digest(self, unit: Unit) -> str:
        """A digest of everything that decides what is executed for the unit."""
        with self._lock:
            if unit.parent not in self._input_digests:
                planned = self.planned_attempts[unit.parent]
                self._input_digests[unit.parent] = digest_of(
                    generation=self.generation_key(planned),
                    task=planned.task.version,
                    terms=planned.config.model_dump(  # this name is part of the stored digest
                        include={"sandbox", "execute_empty", "fresh", "absent", "environment"},
                        exclude_none=True,
                    ),
                )
            return digest_of(
                attempt=self._input_digests[unit.parent], rerun=self.rerun_salt(unit, Step.EXECUTE)
            )[:16]

    def attempt_record(self, attempt: Attempt) -> AttemptRecord | None:
        """Return the attempt's newest record, preferring one whose scores were read by the current rules."""
        planned = self.planned_attempts[attempt]
        key = self.generation_key(planned)
        found = [each for each in reversed(self._attempts.get(attempt, [])) if each.generation.key == key]
        if len(found) > 1:
            rules = reading_version(planned.task.spec, planned.gold)
            found.sort(key=lambda each: each.generation.scores_version != rules)
        return next(iter(found), None)

    def attempt_history(self) -> list[AttemptRecord]:
        with self._lock:
            return [record for records in self._attempts.values() for record in records]

    def history(self, unit: Unit) -> list[UnitRecord]:
        """Every result that the unit has had, superseded ones included, oldest first."""
        return list(self._records.get(unit, ()))

    def record(self, unit: Unit) -> UnitRecord | None:
        """Return the unit's result, preferring one graded by current gold, then a verdict, then the last."""
        if not (history := self.history(unit)):
            return None
        wanted = (self.take(unit), self.input_digest(unit))
        gold = self.planned_attempts[unit.parent].planned_task.gold_version
        current = (record for record in reversed(history) if (record.take, record.evidence) == wanted)
        return max(
            current, key=lambda each: (each.gold_version == gold, each.outcome.is_verdict), default=None
        )

    def outcome(self, unit: Unit) -> Outcome:
        return record.outcome if (record := self.record(unit)) else Outcome.PENDING

    def is_finished(self, unit: Unit) -> bool:
        record = self.record(unit)
        gold = self.planned_attempts[unit.parent].planned_task.gold_version
        return record is not None and record.outcome.is_verdict and record.gold_version == gold

    def unfinished(self, units: Iterable[Unit], *, generate_only: bool = False) -> list[Unit]:
        if generate_only:
            return [unit for unit in units if not self.attempt_record(unit.parent)]
        return [unit for unit in units if not self.is_finished(unit)]

    def known_execution(self, unit: Unit) -> str | None:
        """The execution that the unit already has, when only its grading is left to do."""
        digest = self.input_digest(unit)
        records = reversed(self.history(unit))
        return next((each.execution for each in records if each.evidence == digest and each.execution), None)

    def overruling(self, record: UnitRecord) -> Overruling | None:
        found = self._overrulings.get((record.unit, record.patch or ""))
        return found if found and not found.withdrawn else None

    def _fold(self, name: str, entry: JournalEntry) -> None:
        self.entries += 1
        match entry:
            case Plan():
                bisect.insort(self._plans, (name, entry), key=lambda named: named[0])
                self._fold_plans()
            case AttemptRecord():
                self._attempts[entry.attempt].append(entry)
            case UnitRecord():
                self._records[entry.unit].append(entry)
            case Retake():
                self._fold_retake(entry)
            case Overruling():
                self._overrulings[entry.unit, entry.patch] = entry
            case _:
                self.cancellations += 1

    def _fold_plans(self) -> None:
        planned_attempts: dict[Attempt, PlannedAttempt] = {}
        for _, plan in self._plans:
            for planned in plan.planned_attempts():
                planned_attempts[planned.attempt] = planned.after(planned_attempts.get(planned.attempt))
        first_name, first = self._plans[0]
        self.planned_attempts, self.created_at, self.series = (
            planned_attempts,
            written_at(first_name),
            first.series,
        )
        self._input_digests.clear()

    def _fold_retake(self, retake: Retake) -> None:
        # Takes are replaced, not changed in place, because other threads read them without the lock.
        for unit, take in retake.takes:
            self._takes[unit] = {**self._takes[unit], take: retake.step}
        # A patch is shared by its seeds, so the attempt counts the reruns that made it again.
        if retake.step in (Step.GENERATE, Step.APPLY):
            for attempt in {unit.parent for unit, _ in retake.takes}:
                self._takes[attempt] = {**self._takes[attempt], len(self._takes[attempt]) + 1: retake.step}
        self._input_digests.clear()
