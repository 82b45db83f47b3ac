"""Agents inside a task's own container. Its image is BusyBox alone: no C library, bash, Python or git."""

import json
import shutil
import subprocess
import uuid
from contextlib import contextmanager

import pytest

from rexflow.agents.portable import RELAY_PYTHON
from rexflow.agents.spec import AgentSpec, load_agent
from rexflow.core.errors import AgentUnusableError, InfrastructureError, NonRetryableError
from rexflow.core.records import now
from rexflow.jobs.experiment import placement_of
from rexflow.jobs.live_agent import LiveAgent
from rexflow.jobs.score_log import Scoring
from rexflow.pool.job import Lease
from rexflow.sandboxes.registry import get_sandbox
from rexflow.sandboxes.session import SessionConfig
from rexflow.store import Store, layout
from rexflow.store.manifests import ScoreEntry
from rexflow.store.score_log import read_score_logs
from tests.agents.solving import CARELESS, MODELS, Edit, editing, finishing, running
from tests.gateway.scripted import Fail, Say, Use
from tests.support import write_files
from tests.waiting import wait_until

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]

IMAGE_FILES = {
    "etc/passwd": "root:x:0:0::/root:/bin/sh\nada:x:1000:1000::/absent:/bin/sh\n",
    "etc/group": "root:x:0:\nada:x:1000:\n",
    "app/main.py": "x = 1\n",
    "tmp/.keep": "",
}
MCP_SERVER = """
import json, sys
for line in sys.stdin:
    if "id" in (call := json.loads(line)):
        greeting = {"capabilities": {"tools": {}}, "serverInfo": {"name": "notes", "version": "1"}}
        result = {
            "initialize": call.get("params", {}) | greeting,
            "tools/list": {"tools": [{"name": "ask", "description": "?", "inputSchema": {"type": "object"}}]},
            "tools/call": {"content": [{"type": "text", "text": "answered".upper()}]},
        }.get(call["method"], {})
        print(json.dumps({"jsonrpc": "2.0", "id": call["id"], "result": result}), flush=True)
"""
NOTES = {"name": "notes", "transport": "stdio", "command": RELAY_PYTHON, "args": ["-ISc", MCP_SERVER]}
# For each program: calls that come before its edit, and what its model has then been shown.
LOOKING = {
    "aider": ([], ["x = 1", "the MCP server notes"]),
    # It searches by starting its own program again.
    "claude-code": (
        [Use("Grep", {"pattern": "x = "}), Use("mcp__notes__ask", {})],
        ["Found 1 file", "ANSWERED"],
    ),
    "codex": ([], ["list_mcp_resources"]),
    "mini-swe-agent": ([], ["the MCP server notes"]),
    "openhands": ([Use("ask", {})], ["ANSWERED"]),
}


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    if reason := get_sandbox("docker").unavailable():
        pytest.skip(reason)
    busybox = shutil.which("busybox") or pytest.skip("busybox-static is not installed")
    root = write_files(tmp_path_factory.mktemp("bare"), IMAGE_FILES)
    (root / "bin").mkdir()
    (root / "usr").mkdir()
    (root / "usr/bin").symlink_to("../bin")
    shutil.copy(busybox, root / "bin")
    for name in set(subprocess.check_output([busybox, "--list"], text=True).split()) - {"busybox"}:
        (root / "bin" / name).symlink_to("busybox")
    for name, mode in {".": 0o755, "tmp": 0o1777, "app": 0o777, "app/main.py": 0o666}.items():
        (root / name).chmod(mode)
    archive = subprocess.check_output(["tar", "-C", root, "-c", "."])
    made = subprocess.check_output(["docker", "import", "-"], input=archive).decode().strip()
    yield made
    subprocess.run(["docker", "rmi", "--force", made], capture_output=True, check=False)


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "results")


def agent_of(store, **settings):
    loaded = load_agent(AgentSpec(**{"kind": "command", **settings}))
    return LiveAgent(store, uuid.uuid4().hex, loaded.spec, loaded.folder)


def calling(store, model, turns=1, **settings):
    command = CARELESS.format(turns=turns)
    return agent_of(store, command=command, model="openai/gpt-5", base_url=model.url, **settings)


def probed_too_early():
    raise AssertionError("the GPUs were probed while the session's services could hold them")


@contextmanager
def opened(agent, image, **config):
    agent.prepare()
    with (
        agent.attempt(Lease("here", check_devices=probed_too_early)) as attempt,
        get_sandbox("docker").open(SessionConfig(image, mounts=attempt.mounts, **config)) as session,
    ):
        yield attempt, session


def printed(session, command):
    chunks = []
    session.exec(command, output=lambda _, chunk: chunks.append(chunk))
    return b"".join(chunks).decode()


def generation_of(attempt):
    return attempt.generation(placement_of(get_sandbox("docker"), Lease("here"), now()))


@pytest.mark.usefixtures("programs")
@pytest.mark.parametrize("kind", MODELS)
def test_each_program_works_as_another_user_in_an_image_that_has_nothing(store, model, image, kind):
    agent = agent_of(store, kind=kind, model=MODELS[kind], base_url=model.url, max_calls=10)
    command = (
        "pkill -f 'pytho[n]'; grep -q 'x = 1' main.py && echo x = $(id -u) $(command -v python) > main.py"
    )
    if kind == "aider":
        model.replies(*editing(kind, [Edit("main.py", "x = 1\n", "x = 1000\n")]))
    else:
        model.replies(*LOOKING[kind][0], running(kind, f"{command}; score"), finishing(kind))

    with opened(agent, image) as (attempt, session):
        scoring = Scoring(lambda entry: entry.model_copy(update={"raw_score": 7}))
        ended = attempt.run(
            session,
            "Make x the user's id.",
            user="ada",
            cwd="/app",
            mcp_servers=[NOTES],
            skills="/skills",
            scoring=scoring,
        )
        assert printed(session, "cat /app/main.py; ls -A /app") == "x = 1000\nmain.py\n"

    assert ended.exit.code == 0
    assert ("Entry 1: score = 7" in json.dumps(model.calls[-1].body)) == (kind != "aider")
    for text in ("Make x the user's id.", "/skills is a skill", *LOOKING[kind][1]):
        assert text in json.dumps(model.calls[-1].body)


def test_the_steps_of_a_task_share_one_limit_on_calls_and_one_trajectory(store, model, image):
    model.replies(Say("first"), Say("second"), Say("third"))
    agent, turns = calling(store, model, turns=2, max_calls=3), []

    def work():
        with opened(agent, image) as (attempt, session):
            turns.extend(attempt.run(session, f"Step {n}", cwd="/app") for n in range(3))
            generation = generation_of(attempt)
        agent.outbox.put(generation, patch=b"")

    generation = agent.deliver(work, Lease("here"))

    assert [turn.last_message for turn in turns] == ["second", "third", None]
    assert (generation.usage.calls, generation.limit_reached, len(model.calls)) == (3, "calls", 3)
    trajectory = json.loads(store.read(layout.atif_trajectory(agent.key)))
    assert [step["message"] for step in trajectory["steps"]][:3] == ["first", "second", "third"]


def test_a_step_that_runs_out_of_time_is_ended_and_the_next_one_runs(store, image):
    agent = agent_of(store, command='eval "$(cat "$REXFLOW_INSTRUCTIONS")"')
    with opened(agent, image) as (attempt, session):
        slow = attempt.run(session, "sleep 777", seconds=1)
        quick = attempt.run(session, "sleep 888 >/dev/null 2>&1 &")
        wait_until(lambda: "sleep 888" in printed(session, "ps"))
        assert "sleep 777" not in printed(session, "ps")
        assert generation_of(attempt).limit_reached == "time"
    assert (slow.timed_out, quick.timed_out, quick.exit.code) == (True, False, 0)


def test_a_scorer_in_the_container_answers_score_and_its_entries_outlast_a_fault(store, image):
    agent = agent_of(store, command="score; echo 7 > /tmp/answer; score; score --log; score")

    def score(entry):
        assert len(read_score_logs(store, agent.key).current) == len(attempt.scores)
        if len(attempt.scores) == 3:
            raise InfrastructureError("the scorer broke")
        answer = printed(session, "cat /tmp/answer 2>/dev/null")
        raw = {"raw_score": float(answer)} if answer else {"cause": "no answer"}
        return entry.model_copy(update={**raw, "message": "Keep going.", "details": "private"})

    with (
        pytest.raises(InfrastructureError, match="the scorer broke"),
        opened(agent, image) as (attempt, session),
    ):
        attempt.add_score(ScoreEntry(at=now(), elapsed_seconds=0, raw_score=1))
        attempt.run(session, "Score.", user="ada", scoring=Scoring(score))

    log = store.read(layout.agent_log(agent.key)).decode()
    assert "Entry 2: invalid (no answer)\nKeep going.\nEntry 3: score = 7.0\nKeep going.\n" in log
    assert "private" not in log
    assert [entry.raw_score for entry in read_score_logs(store, agent.key).current] == [1, None, 7]


def test_an_agents_calls_wait_while_it_is_scored(store, model, image):
    model.replies(Say())
    waiting = "score & until [ -e /tmp/scoring ]; do sleep 0.05; done; touch /tmp/calling"
    command = f"{waiting}\n{CARELESS.format(turns=1)}wait"
    agent = agent_of(store, command=command, model="openai/gpt-5", base_url=model.url)

    def score(entry):
        session.exec("touch /tmp/scoring; until [ -e /tmp/calling ]; do sleep 0.05; done; sleep 2")
        return entry.model_copy(update={"raw_score": len(model.calls)})

    with opened(agent, image) as (attempt, session):
        attempt.run(session, "Score.", cwd="/app", scoring=Scoring(score))
    assert (attempt.scores[0].raw_score, len(model.calls)) == (0, 1)


def test_faults_that_are_not_the_agents_raise(store, model, image):
    model.replies(Say(), Fail(401, "Invalid key"))
    with opened(calling(store, model), image) as (attempt, session):
        attempt.run(session, "Step 1", cwd="/app")
        with pytest.raises(AgentUnusableError, match="Invalid key"):
            attempt.run(session, "Step 2", cwd="/app")

    with opened(calling(store, model), image) as (attempt, session):
        with pytest.raises(NonRetryableError, match="programs do not start there"):
            attempt.run(session, "Step 1", variables={"LD_DEBUG": "help"})
        with pytest.raises(NonRetryableError, match=r"no agent can start.*/absent"):
            attempt.run(session, "Step 1", cwd="/absent")

    with (
        opened(agent_of(store, command="node solve.js"), image) as (attempt, session),
        pytest.raises(NonRetryableError, match=r"cannot start(?s:.*)node: command not found"),
    ):
        attempt.run(session, "Step 1")


def test_an_attempt_whose_copied_programs_lost_a_file_does_not_count(store, image, tmp_path, monkeypatch):
    monkeypatch.setenv("REXFLOW_HOME", str(tmp_path / "home"))  # other tests share the usual copies
    agent = agent_of(store, command="echo 'x = 2' > /app/main.py")
    with opened(agent, image) as (attempt, session):
        unread = next(attempt.mounts[0].source.rglob("antigravity.py"))
        unread.unlink()
        with pytest.raises(InfrastructureError, match="lost files while the agent ran"):
            attempt.run(session, "Raise x.")
    agent.prepare()
    assert unread.exists()
