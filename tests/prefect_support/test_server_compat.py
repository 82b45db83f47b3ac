"""Each change to Prefect's server."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from rexflow.prefect_support import compat
from rexflow.prefect_support.connection import talking_to
from rexflow.prefect_support.server import ListenSettings, server_process, service_environment, start_server
from tests.waiting import wait_for

pytestmark = pytest.mark.usefixtures("prefect_server")


@pytest.fixture
def client():
    from prefect import get_client

    with get_client(sync_client=True) as client:
        yield client


def test_the_servers_application_answers(client):
    assert client.hello().is_success


def test_runs_that_are_submitted_at_once_are_all_accepted(client, prefect_server):
    flow = client.create_flow_from_name(uuid.uuid4().hex)
    url = f"{prefect_server.api_url}/deployments/{client.create_deployment(flow, 'busy')}/create_flow_run"
    login = tuple(prefect_server.login.split(":"))

    def submit(_):
        return httpx.post(url, json={}, auth=login, timeout=120, trust_env=False).status_code

    with ThreadPoolExecutor(6) as threads:
        assert set(threads.map(submit, range(18))) == {201}


def run_steps(client):
    """Run twenty steps at one go, and return their task runs in order. The last is named so, and fails."""
    from prefect import flow, get_run_logger, runtime, task
    from prefect.client.schemas.filters import FlowRunFilter

    @task(task_run_name="{name}")
    def step(number, name):
        compat.add_tags(number=str(number))
        get_run_logger().info("it's step %s", number)
        assert number < 19

    @flow
    def stepping():
        with compat.holding_first_states():
            for number in range(20):
                step(number, f"{number:02}" if number < 19 else "aggregate night", return_state=True)
        return runtime.flow_run.id

    own = FlowRunFilter(id={"any_": [stepping()]})
    compat.send_what_is_queued()
    wait_for(lambda: len(client.read_task_runs(flow_run_filter=own)) == 20)
    return sorted(client.read_task_runs(flow_run_filter=own), key=lambda run: run.name)


def test_each_step_of_a_batch_has_its_own_tags_state_and_log(client):
    from prefect.client.schemas.filters import LogFilter

    for number, run in enumerate(run_steps(client)):
        assert (run.tags, run.state.name) == ([f"number:{number}"], "Completed" if number < 19 else "Failed")
        assert client.read_logs(LogFilter(task_run_id={"any_": [run.id]}))[0].message == f"it's step {number}"


@pytest.fixture
def standing_client():
    """A client of a server like that of `rexflow up`. An embedded one has no feed and no automations."""
    from prefect import get_client

    compat.send_what_is_queued()  # or the sender of an earlier test would go on with its own server
    listening = ListenSettings(port=0)
    # So steps are written only when a run's last one comes.
    never = {"PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "3600"}
    with listening.open() as listener:
        address = listening.address(listener)
        with server_process(listener, service_environment(address) | never, "standing.log") as server:
            start_server(server, address.api_url)
            with talking_to(address), get_client(sync_client=True) as client:
                yield client


@pytest.mark.full
def test_a_step_that_succeeded_is_seen_by_automations_but_is_not_in_the_feed(standing_client):
    def feed(resources):
        query = {"filter": {"resource": {"id": resources}}}
        found = standing_client.request("POST", "/events/filter", json=query).json()
        return [event["event"] for event in found["events"]]

    trigger = {
        "type": "event",
        "expect": ["prefect.task-run.Completed"],
        "match_related": {"prefect.resource.id": "prefect.tag.number:7"},
        "posture": "Reactive",
    }
    automation = {"name": uuid.uuid4().hex, "trigger": trigger, "actions": [{"type": "do-nothing"}]}
    made = standing_client.request("POST", "/automations/", json=automation).json()["id"]
    steps = [f"prefect.task-run.{run.id}" for run in run_steps(standing_client)]

    assert wait_for(lambda: feed(steps), seconds=40) == ["prefect.task-run.Failed"]
    wait_for(lambda: "prefect.automation.triggered" in feed([f"prefect.automation.{made}"]), seconds=40)
