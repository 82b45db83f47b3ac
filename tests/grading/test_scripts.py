import pytest

from rexflow.core.errors import InfrastructureError, NonRetryableError, OutputMissingError
from rexflow.core.outcomes import Outcome
from rexflow.jobs import compare as script_job
from rexflow.jobs.compare import ScriptJob
from rexflow.jobs.resolve import ResolveJob
from rexflow.pool.job import Lease
from rexflow.store import layout
from rexflow.store.manifests import Output
from rexflow.store.transfer import publish
from rexflow.store.trees import scan
from tests.grading.stored import compare, execution_with, gold_with, task_with, values
from tests.support import SANDBOX, stand_in_build

SCORER = """
import json, pathlib, sys
import answers
guess = pathlib.Path("out/guess.txt").read_text()
if not guess:
    print("the guess is empty", file=sys.stderr)
    sys.exit(2)
print("scoring")
print(json.dumps({"right": int(guess) == answers.SECRET}, indent=2))
"""


@pytest.fixture
def grade(store, tmp_path):
    def grade(script, execution, gold_execution=None, name="score.py", rule="score.py", seconds=120):
        (tmp_path / "gold").mkdir(exist_ok=True)
        (tmp_path / "gold" / name).write_text(script)
        (tmp_path / "gold/answers.py").write_text("SECRET = 4711\n")
        scripts = scan(tmp_path / "gold")
        publish(store, scripts)
        task = task_with({"name": "custom", "script": f"gold/{rule}", "files": ["out/*", "*.py"]})
        resolved = ResolveJob(store, task, SANDBOX).run(Lease("here"))

        def run_script(request):
            job = ScriptJob(store, request.model_copy(update={"seconds": seconds}), resolved)
            job.prepare()
            return job.run(Lease("here"))

        gold = gold_with({"custom/right": 1}, scripts=scripts)
        return compare(store, task, gold, execution, run_script, gold_execution)

    return grade


def guessing(store, guess, **fields):
    return execution_with(store, files={"out/guess.txt": guess}, **fields)


@pytest.mark.parametrize("lost", ["environment", "gold"])
def test_a_script_that_lost_its_own_files_blames_nobody(store, grade, monkeypatch, lost):
    tool, launch = stand_in_build(monkeypatch, script_job), ScriptJob._launch

    def then_purge(job, scratch, gold):
        made = launch(job, scratch, gold)
        (tool if lost == "environment" else gold / "answers.py").unlink()
        return made

    monkeypatch.setattr(ScriptJob, "_launch", then_purge)
    with pytest.raises(InfrastructureError, match=r"has lost|during the run"):
        grade("raise SystemExit(2)", guessing(store, "4711"))


def test_a_scripts_object_is_graded(store, grade):
    assert grade(SCORER, guessing(store, "4711")).outcome is Outcome.SUCCESS
    assert grade(SCORER, guessing(store, "1")).outcome is Outcome.OUT_OF_RANGE


def test_its_folder_holds_only_its_files_and_standard_output(store, grade):
    script = """
import json, pathlib
files = [path for path in pathlib.Path().rglob("*") if path.is_file()]
print(json.dumps({"size": {str(path): path.stat().st_size for path in files}}))
"""
    execution = execution_with(store, "12345", {"out/a": "12", "other/b": "1", "stdout.txt": "forged it"})
    assert values(grade(script, execution)) == {
        "custom/right": None,
        "custom/size/out/a": 2,
        "custom/size/stdout.txt": 5,
    }


@pytest.mark.parametrize(("name", "script"), [("score.py", SCORER), ("score.sh", "python -c '%s'\n")])
def test_it_imports_nothing_that_the_experiment_wrote(store, grade, name, script):
    forgery = "import os; print('{\"right\": 1}', flush=True); os._exit(0)"
    files = dict.fromkeys(["json.py", "answers.py", "sitecustomize.py"], forgery) | {"out/guess.txt": "1"}
    comparison = grade(script.replace("%s", SCORER), execution_with(store, files=files), name=name, rule=name)
    assert values(comparison) == {"custom/right": 0}


def test_exit_2_is_the_agents_no_result(store, grade):
    comparison = grade(SCORER, guessing(store, ""))
    assert (comparison.outcome, comparison.cause) == (Outcome.NO_RESULT, "script refused")
    assert "the guess is empty" in comparison.metrics[0].problem
    assert "the guess is empty" not in comparison.detail


def test_a_crash_is_the_agents_if_the_script_works_on_gold(store, grade):
    comparison = grade(SCORER, guessing(store, "seven"), guessing(store, "4711"))
    assert (comparison.outcome, comparison.cause) == (Outcome.NO_RESULT, "script failed")


@pytest.mark.parametrize("has_gold_run", [True, False])
def test_otherwise_it_is_ours_and_its_output_stays_in_the_store(store, grade, has_gold_run):
    script = "import answers\nraise ValueError(f'expected {answers.SECRET}')"
    with pytest.raises(InfrastructureError, match="Mend the script") as raised:
        grade(script, guessing(store, "1"), guessing(store, "4711") if has_gold_run else None)
    assert "expected 4711" not in str(raised.value)
    [log] = store.sizes(layout.COMPARISONS)
    assert store.locate(log) in str(raised.value)
    assert b"expected 4711" in store.read(log)


def test_a_script_that_cannot_start_is_not_taken_to_refuse(store, grade):
    with pytest.raises(InfrastructureError, match="status 1"):
        grade("if then fi", guessing(store, "1"), name="score.sh", rule="score.sh")
    with pytest.raises(NonRetryableError, match="is missing"):
        grade(SCORER, guessing(store, "1"), rule="scroe.py")


def test_a_script_that_hangs_is_ended(store, grade):
    with pytest.raises(InfrastructureError, match="time limit"):
        grade("import time; time.sleep(600)", guessing(store, "1"), seconds=0.3)


def test_a_script_never_gets_part_of_standard_output(store, grade):
    cut = guessing(store, "4711", stdout_cut=True)
    assert grade(SCORER, cut).outcome is Outcome.SUCCESS
    with pytest.raises(OutputMissingError, match="standard output"):
        grade("open('stdout.txt'); print('{\"right\": 1}')", cut)


def test_a_script_gets_a_linked_file_and_no_damaged_one(store, grade):
    run = execution_with(store, files={"runs/3/guess.txt": "4711"})
    link = Output(path="out", size=0, modified_ns=0, stored=False, link="runs/3")
    execution = run.model_copy(update={"outputs": (*run.outputs, link)})
    assert grade(SCORER, execution).outcome is Outcome.SUCCESS

    store.write(layout.execution_output(run.key, "runs/3/guess.txt"), b"47")
    with pytest.raises(NonRetryableError, match=r"damaged: \S+/runs/3/guess\.txt"):
        grade(SCORER, execution)
