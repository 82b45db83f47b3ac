import subprocess
import sys

import pytest

import rexflow
from rexflow.core.records import now
from rexflow.operations.gc import store_garbage
from rexflow.sandboxes.holds import holding
from rexflow.store import Store
from rexflow.utils.files import lock_file, scratch_folder
from tests.support import files_under
from tests.support import rexflow as command

WRITES = "echo '{\"accuracy\": 0.5}' > scores.json; head -c 100000 /dev/zero > model.bin\n"
DIES_IN_A_WORKSPACE = """
import os, rexflow.utils.files
with rexflow.utils.files.scratch_folder("stage") as folder:
    os._exit(0)
"""


def test_gc_frees_only_old_outputs_that_no_metric_reads(lab):
    metrics = [{"name": "accuracy", "file": "scores.json", "key": "accuracy"}]
    lab.task(solution=WRITES, metrics=metrics)
    lab.run()
    stored = files_under(lab.results)

    def gc(*options):
        return command("gc", "--results", lab.results, *options, REXFLOW_HOME=lab.folder / "home").stdout

    assert gc() == "Freed 0B.\n"
    assert "Would free 97.7KB" in gc("--older-than", "0.001s", "--dry-run")
    assert files_under(lab.results) == stored
    assert "1 output of night: toy · gold" in gc("--older-than", "0.001s")

    assert [path.name for path in stored.keys() - files_under(lab.results).keys()] == ["model.bin"]
    lab.task(solution=WRITES, metrics=metrics, ranges={"accuracy": {"value": 0.7}})
    assert [flip.after.outcome for flip in rexflow.regrade(results=lab.results).flips] == ["out_of_range"]


def test_gc_frees_abandoned_workspaces_and_old_copies_but_nothing_in_use(tmp_path, monkeypatch):
    home = tmp_path / "home"
    monkeypatch.setenv("REXFLOW_HOME", str(home))
    subprocess.run([sys.executable, "-c", DIES_IN_A_WORKSPACE], check=True)
    for name in ("trees/old", "trees/in-use", "environments/old", "outbox/paid"):
        (home / name).mkdir(parents=True)

    with scratch_folder("stage") as live, holding([home / "trees/in-use"]):
        done = command("gc", "--older-than", "0.001s", cwd=tmp_path)
        left = {path for path in home.glob("*/*") if path.parent.name != "locks"}

    assert "abandoned workspace" in done.stdout
    assert left == {live, home / "trees/in-use", home / "outbox/paid"}
    assert list(home.glob("locks/held-scratch-*")) == [lock_file(live)]


def test_a_process_leaves_no_file_for_its_scratch_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("REXFLOW_HOME", str(tmp_path))
    subprocess.run([sys.executable, "-c", DIES_IN_A_WORKSPACE.replace("os._exit(0)", "pass")], check=True)
    assert list(tmp_path.glob("*/*")) == []


@pytest.mark.full
def test_a_new_metric_passes_over_every_execution_whose_file_was_freed(lab):
    for night, file in enumerate(("a.json", "b.json", "c.json")):
        writes = "echo '{\"accuracy\": 0.5}' | tee a.json b.json c.json\n"
        lab.task(solution=writes, metrics=[{"name": "accuracy", "file": file, "key": "accuracy"}])
        lab.run()
        assert (lab.outcomes(), len(lab.executions())) == ({"gold": "success"}, night + 1)
        for garbage in store_garbage(Store(lab.results), now()):
            garbage.free()
