"""Every change to the internals of Prefect's server. Each has a test that fails if Prefect changes it.

Prefect is imported inside the functions, because `connection.import_prefect` must choose its home first.
"""

import contextlib
import contextvars
import inspect
from collections.abc import AsyncIterator, Callable
from typing import Any

_ROWS = "rexflow_rows"
_LAST_STEP = b'"prefect.resource.name":"aggregate '
_STEP_SUCCEEDED = ("prefect.task-run.Completed", "prefect.task-run.Cached")


def server_app() -> Any:
    """Prefect's server as an ASGI application, which rexflow can guard against other sites' pages.

    A request takes SQLite's write lock as its transaction begins, and so waits its turn. Left to read first,
    it gets a 503 whenever another has written meanwhile, and Prefect's UI does not try again.
    """
    from prefect.server.api.server import create_app
    from prefect.server.database.configurations import AioSqliteConfiguration

    _insert_rows_with_one_statement()
    _record_the_last_step_at_once()
    _pass_over_successful_steps()
    app, begin = create_app(), AioSqliteConfiguration.begin_transaction
    in_request = contextvars.ContextVar("in_request", default=False)

    def begin_locked(self: AioSqliteConfiguration, session: Any, with_for_update: bool = False) -> Any:
        return begin(self, session, with_for_update or in_request.get())

    async def marked(scope: Any, receive: Any, send: Any) -> None:
        in_request.set(scope["type"] == "http")
        await app(scope, receive, send)

    AioSqliteConfiguration.begin_transaction = begin_locked  # type: ignore[method-assign]
    return marked


def _insert_rows_with_one_statement() -> None:
    """Have SQLite run one prepared statement for each row of a batch of steps or logs.

    Prefect writes the rows into the statement's text, and compiling that is a third of the server's work.
    """
    from prefect.server.database import orm_models
    from prefect.server.database.query_components import AioSqliteQueryComponents
    from sqlalchemy import event, orm
    from sqlalchemy.dialects import sqlite

    batched = (orm_models.TaskRun, orm_models.TaskRunState, orm_models.Log)

    class BatchInsert(sqlite.Insert):
        inherit_cache = True

        def values(self, *given: Any, **named: Any) -> Any:
            if given and isinstance(given[0], list) and len(given[0]) > 1:
                return self.execution_options(**{_ROWS: given[0]}, dml_strategy="raw")
            return super().values(*given, **named)

    def insert(self: object, model: Any) -> sqlite.Insert:
        return BatchInsert(model) if model in batched else sqlite.insert(model)

    @event.listens_for(orm.Session, "do_orm_execute")
    def pass_rows(state: orm.ORMExecuteState) -> Any:
        if rows := state.execution_options.get(_ROWS):
            return state.session.execute(state.statement.execution_options(**{_ROWS: None}), rows)
        return None

    AioSqliteQueryComponents.insert = insert  # type: ignore[method-assign,assignment]


def _record_the_last_step_at_once() -> None:
    """Write the steps that wait as soon as a run's last one has come, since the run ends only after that.

    A shorter interval would not do: each write is slow to set up, however few steps it holds.
    """
    from prefect.server.services import task_run_recorder

    create_recorder = task_run_recorder.consumer

    @contextlib.asynccontextmanager
    async def create_prompt_recorder(*given: Any, **named: Any) -> AsyncIterator[Any]:
        async with create_recorder(*given, **named) as record:
            flush = inspect.getclosurevars(record).nonlocals["flush"]

            async def handle(message: Any) -> None:
                await record(message)
                if _LAST_STEP in message.data:
                    await flush()

            yield handle

    task_run_recorder.consumer = create_prompt_recorder


def _pass_over_successful_steps() -> None:
    """Store no event for a step that succeeded. Its task run is recorded, and any automations see it."""
    from prefect.server.events import triggers
    from prefect.server.events.services import event_persister

    event_persister.create_handler = _filtered(event_persister.create_handler, wants_all=lambda: False)
    triggers.consumer = _filtered(triggers.consumer, wants_all=lambda: bool(triggers.triggers))


def _filtered(create_handler: Any, wants_all: Callable[[], bool]) -> Any:
    @contextlib.asynccontextmanager
    async def create_filter(*given: Any, **named: Any) -> AsyncIterator[Any]:
        async with create_handler(*given, **named) as handler:

            async def handle(message: Any) -> None:
                if message.attributes.get("event") not in _STEP_SUCCEEDED or wants_all():
                    await handler(message)

            yield handle

    return create_filter
