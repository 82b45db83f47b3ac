"""Every use of the internals of Prefect's client. Each has a test that fails if Prefect changes it.

Prefect is imported inside the functions, because `connection.import_prefect` must choose its home first.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import logging
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from uuid import UUID

    from prefect import Flow
    from prefect.client.schemas.objects import FlowRun, State, TaskRun
    from prefect.context import TaskRunContext
    from prefect.events import Event

_DRAIN_SECONDS = 20
_GATHER_SECONDS = 0.2
_MOST_RELATED = 1000
_lock = threading.Lock()
_allowed_before: list[bool] = []
"""One entry for each open block that forbids a temporary server. The first is the user's own setting."""
_held: contextvars.ContextVar[dict[UUID, Callable[[], object]] | None] = contextvars.ContextVar(
    "held", default=None
)


def run_flow(flow: Flow[..., Any], flow_run: FlowRun | None, parameters: dict[str, Any]) -> State[Any]:
    """Run a flow in this process, as `flow_run` if there is one, and return its last state."""
    from prefect import flow_engine
    from prefect.client.schemas.objects import State

    # Told of the deployment, Prefect's engine would first open a websocket to listen for Suspend.
    flow_run = flow_run and flow_run.model_copy(update={"deployment_id": None})
    state = flow_engine.run_flow(flow, flow_run, parameters, return_type="state")
    assert isinstance(state, State)
    return state


def add_tags(**tags: str) -> None:
    """Tag the running step. The server learns of the tags with the step's next state.

    For a step that starts with tags, Prefect asks its server about concurrency limits. That costs more than
    most steps do, and fails the step if the server is away.
    """
    from prefect.context import TaskRunContext

    if context := TaskRunContext.get():
        added = (f"{name}:{value}" for name, value in tags.items())
        context.task_run.tags = sorted({*context.task_run.tags, *added})


@contextlib.contextmanager
def holding_first_states() -> Iterator[Callable[[], None]]:
    """In the block, a step is not reported as Pending or Running until the yielded function is called.

    Most steps end within milliseconds, and their last state tells the server all. The two before it would
    be most of the server's work. Prefect's "Finished in state" is dropped too, since steps log their results.
    """
    from prefect import task_engine

    task_engine.emit_task_run_state_change_event = _emit_unless_held  # type: ignore[attr-defined]
    logging.getLogger("prefect.task_runs").addFilter(_is_worth_logging)
    held: dict[UUID, Callable[[], object]] = {}

    def report() -> None:
        for emit in filter(None, (held.pop(step, None) for step in list(held))):
            emit()

    token = _held.set(held)
    try:
        yield report
    finally:
        _held.reset(token)


def _emit_unless_held(
    task_run: TaskRun,
    initial_state: State[Any] | None,
    validated_state: State[Any],
    follows: Event | None = None,
) -> Event | None:
    from prefect.utilities.engine import emit_task_run_state_change_event

    emit = partial(emit_task_run_state_change_event, task_run, initial_state, validated_state, follows)
    if (held := _held.get()) is None:
        return emit()
    if validated_state.name in ("Pending", "Running"):
        # The state keeps its own time, so the server ignores it if it arrives after a later one.
        held[task_run.id] = partial(contextvars.copy_context().run, emit)
        return None
    held.pop(task_run.id, None)
    return emit()


def _is_worth_logging(record: logging.LogRecord) -> bool:
    return _held.get() is None or record.levelno > logging.INFO or record.funcName != "log_finished_message"


def cache_in_memory(context: TaskRunContext, result: object = None) -> None:
    """Have a step find this result in Prefect's cache, and write none there.

    One key must always stand for one result, since Prefect also remembers results by their keys.
    """
    storage = context.result_store.result_storage = _OneResult()  # type: ignore[assignment]
    if result:
        storage.content = context.result_store.create_result_record(result).serialize()


class _OneResult:
    content: bytes | None = None

    def read_path(self, *_: object, **__: object) -> bytes | None:
        return self.content

    def write_path(self, *_: object, **__: object) -> None:
        pass

    def _resolve_path(self, _: str) -> None:
        """Keys are no paths. Without this, Prefect would take them to lie in the working folder."""


def send_in_batches() -> None:
    """Let logs and events gather for a moment. Waking for each one takes three threads."""
    from prefect._internal.concurrency.services import _QueueServiceBase
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    async def get_item(self: _QueueServiceBase[Any], timeout: float | None = None) -> Any:
        if self._queue.empty():
            await asyncio.sleep(_GATHER_SECONDS)
        return await _QueueServiceBase._get_item(self, timeout)

    APILogWorker._get_item = EventsWorker._get_item = get_item  # type: ignore[method-assign]


def reuse_related_resources() -> None:
    """Work out a step's flow, work pool and tags as Prefect's resources once, and not for each event."""
    from prefect.context import FlowRunContext, TaskRunContext
    from prefect.events import related, worker

    known: dict[object, list[Any]] = {}

    async def related_resources(client: Any, exclude: set[str]) -> list[Any]:
        flow, step = FlowRunContext.get(), TaskRunContext.get()
        run, own = flow and flow.flow_run, step and f"prefect.task-run.{step.task_run.id}"
        if not (run and step and own in exclude):
            return await related.related_resources_from_run_context(client, exclude)
        tags = tuple(step.task_run.tags)
        key = run.id, run.name, tuple(run.tags), tags, frozenset(exclude - {own})
        if (found := known.get(key)) is None:
            found = await related.related_resources_from_run_context(client, exclude)
            if len(known) >= _MOST_RELATED:
                known.clear()
            if tuple(step.task_run.tags) == tags:  # the step runs on, and may have been tagged meanwhile
                known[key] = found
        return list(found)

    worker.related_resources_from_run_context = related_resources  # type: ignore[attr-defined,assignment]


def send_what_is_queued() -> None:
    """Wait for the logs and events that Prefect sends in the background, before their server stops."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    # In a thread, since under a notebook's event loop these calls would only return something to await.
    with ThreadPoolExecutor(1) as thread:
        for worker in (APILogWorker, EventsWorker):
            thread.submit(worker.drain_all, timeout=_DRAIN_SECONDS).result()


def drop_unsent_events() -> None:
    """Empty Prefect's queue of events, each of which it would try for seconds before this process may end."""
    from prefect.events.worker import EventsWorker

    unsent = getattr(EventsWorker.instance(), "_queue", None)
    with contextlib.suppress(queue.Empty):
        while unsent is not None:
            unsent.get_nowait()
            unsent.task_done()


@contextlib.contextmanager
def no_temporary_server() -> Iterator[None]:
    """Forbid Prefect's temporary server in every thread. A notebook gets its own setting back afterwards.

    A thread that did not copy its parent's context reads Prefect's global settings, which hold no address.
    """
    import prefect.context

    setting = prefect.context.GLOBAL_SETTINGS_CONTEXT.settings.server.ephemeral
    with _lock:
        _allowed_before.append(setting.enabled)
        setting.enabled = False
    try:
        yield
    finally:
        with _lock:
            setting.enabled = _allowed_before.pop()


def make_events_obey_settings() -> None:
    """Have Prefect's events heed the setting that forbids a temporary server, which they ignore."""
    import prefect.events.worker
    from prefect.settings import get_current_settings

    def may_start_temporary_server() -> bool:
        settings = get_current_settings()
        return settings.server.ephemeral.enabled and settings.api.key is None

    prefect.events.worker.should_emit_events_to_ephemeral_server = may_start_temporary_server


def console_handlers() -> set[logging.Handler]:
    """The handlers by which Prefect prints its log on the terminal."""
    from prefect.logging.handlers import PrefectConsoleHandler

    loggers = [logging.getLogger(), *logging.getLogger().manager.loggerDict.values()]
    handlers = {handler for logger in loggers for handler in getattr(logger, "handlers", ())}
    public = {handler for handler in handlers if isinstance(handler, PrefectConsoleHandler)}
    return {*public, *logging.getLogger("prefect._internal").handlers}
