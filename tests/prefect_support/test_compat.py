"""Each use of Prefect's internals. test_temporary_server.py shows what forbidding that server does."""

import inspect
import logging
import queue
import time
import uuid
from types import SimpleNamespace

import pytest

from rexflow.prefect_support import compat

pytestmark = pytest.mark.usefixtures("prefect_server")


@pytest.fixture
def client():
    from prefect import get_client

    with get_client(sync_client=True) as client:
        yield client


def eventually(check):
    deadline = time.monotonic() + 60
    while not (found := check()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return found


def test_a_deployments_run_takes_place_here_with_no_deployment(client):
    from prefect import flow
    from prefect.context import FlowRunContext
    from prefect.states import Pending

    seen = []

    @flow
    def noting(word):
        run = FlowRunContext.get().flow_run
        seen.append((word, run.id, run.deployment_id))

    made = client.create_flow_run(noting, state=Pending()).model_copy(update={"deployment_id": uuid.uuid4()})

    assert compat.run_flow(noting, made, {"word": "given"}).is_completed()
    assert seen == [("given", made.id, None)]


def test_the_server_has_a_steps_tags_while_it_runs_and_its_log_after_a_drain(client):
    from prefect import flow, get_run_logger, runtime, task
    from prefect.client.schemas.filters import LogFilter, TaskRunFilter

    word = uuid.uuid4().hex

    @task
    def step(show_states):
        compat.add_tags(word=word)
        show_states()
        tagged = TaskRunFilter(tags={"all_": [f"word:{word}"]})
        runs = eventually(lambda: client.read_task_runs(task_run_filter=tagged))
        get_run_logger().warning(word)
        compat.send_what_is_queued()
        logs = client.read_logs(LogFilter(task_run_id={"any_": [runtime.task_run.id]}))
        return [run.state_name for run in runs], word in [entry.message for entry in logs]

    @flow
    def stepping():
        with compat.holding_first_states() as show_states:
            return step(show_states)

    assert stepping() == (["Running"], True)


def test_a_short_step_is_recorded_whole_from_its_last_state_alone(client):
    from prefect import flow, get_run_logger, runtime, task
    from prefect.client.schemas.filters import LogFilter, TaskRunFilter

    @task
    def step():
        get_run_logger().info("its result")
        return runtime.task_run.id

    @flow
    def stepping():
        with compat.holding_first_states():
            return step(), runtime.flow_run.id

    made, parent = stepping()
    compat.send_what_is_queued()
    [run] = eventually(lambda: client.read_task_runs(task_run_filter=TaskRunFilter(id={"any_": [made]})))
    assert (run.state_name, str(run.flow_run_id), run.run_count) == ("Completed", parent, 1)
    assert run.start_time < run.end_time
    assert [state.name for state in client.read_task_run_states(made)] == ["Completed"]
    assert [each.message for each in client.read_logs(LogFilter(task_run_id={"any_": [made]}))] == [
        "its result"
    ]


def test_a_step_is_cached_only_if_it_is_given_a_result_and_nothing_is_written(tmp_path, caplog):
    from prefect import flow, task
    from prefect.settings import PREFECT_LOCAL_STORAGE_PATH, temporary_settings

    def key(context, parameters):
        compat.cache_in_memory(context, parameters["given"])
        return parameters["given"]

    @task(cache_key_fn=key, persist_result=True, result_serializer="json")
    def step(given):
        return "made"

    @flow(persist_result=False)
    def stepping():
        states = [step(given, return_state=True) for given in (None, "kept", None)]
        states.append(step.with_options(refresh_cache=True)("other", return_state=True))
        return [(state.name, state.result()) for state in states]

    with temporary_settings({PREFECT_LOCAL_STORAGE_PATH: tmp_path}):
        made = ("Completed", "made")
        assert stepping() == [made, ("Cached", "kept"), made, made]
    assert not any(tmp_path.iterdir())
    assert [each.message for each in caplog.records if each.levelno > logging.INFO] == []


def test_logs_and_events_still_wait_by_the_method_that_is_replaced():
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    for worker in (EventsWorker, APILogWorker):
        assert "self._get_item(" in inspect.getsource(worker._main_loop)
        assert worker._get_item.__module__ == compat.__name__


def test_events_have_the_related_resources_that_prefect_would_give_them(monkeypatch):
    from prefect import flow, tags, task
    from prefect.events import emit_event, related, worker
    from prefect.events.clients import AssertingPassthroughEventsClient as Spy

    @task
    def step(word):
        compat.add_tags(word=word)
        emit_event("its.own", {"prefect.resource.id": "thing"})

    @flow
    def stepping():
        for word in "aab":
            step(word)

    def related_in_two_runs():
        Spy.reset()
        for tag in ("first", "second"):
            with tags(tag):
                stepping()
        compat.send_what_is_queued()
        wanted = ("its.own", "prefect.task-run.Completed")
        events = [event for client in Spy.all for event in client.events if event.event in wanted]
        numbers = {}  # the runs' ids differ, but not where each recurs
        return [[numbers.setdefault(each.id, len(numbers)) for each in event.related] for event in events]

    monkeypatch.setattr(worker.EventsWorker, "_client_override", (Spy, ()))
    assert worker.related_resources_from_run_context.__module__ == compat.__name__
    assert "related_resources_from_run_context(" in inspect.getsource(worker.EventsWorker)
    ours = related_in_two_runs()
    original = related.related_resources_from_run_context
    monkeypatch.setattr(worker, original.__name__, original)
    assert len(ours) == 2 * 3 * 2
    assert ours == related_in_two_runs()


def test_unsent_events_are_dropped_and_a_missing_queue_is_skipped(monkeypatch):
    from prefect.events.worker import EventsWorker

    assert isinstance(EventsWorker.instance()._queue, queue.Queue)
    worker = SimpleNamespace()
    with monkeypatch.context() as patch:
        patch.setattr(EventsWorker, "instance", lambda: worker)
        compat.drop_unsent_events()
        worker._queue = queue.Queue()
        worker._queue.put("event")
        compat.drop_unsent_events()
    assert worker._queue.unfinished_tasks == 0


def test_events_still_ask_the_function_that_is_replaced():
    from prefect.events import worker

    for asking in (worker.should_emit_events, worker.EventsWorker.instance):
        assert "should_emit_events_to_ephemeral_server()" in inspect.getsource(asking)


def test_the_global_settings_forbid_a_temporary_server_only_in_the_block(monkeypatch):
    from prefect.context import GLOBAL_SETTINGS_CONTEXT

    setting = GLOBAL_SETTINGS_CONTEXT.settings.server.ephemeral
    monkeypatch.setattr(setting, "enabled", True)
    with compat.no_temporary_server():
        assert not setting.enabled
    assert setting.enabled


def test_the_handlers_of_both_of_prefects_terminal_logs_are_found():
    from prefect.logging.handlers import PrefectConsoleHandler

    internal = set(logging.getLogger("prefect._internal").handlers)
    assert internal
    assert internal < compat.console_handlers()
    assert any(isinstance(handler, PrefectConsoleHandler) for handler in compat.console_handlers())
