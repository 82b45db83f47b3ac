"""What goes wrong with the worker's machine during an attempt never counts against the agent."""

import contextlib
import shutil

import pytest

from rexflow.core.errors import InfrastructureError
from rexflow.jobs import agent_setup, apply, machine_checks
from rexflow.pool.job import Lease
from rexflow.sandboxes.supervision import Room
from rexflow.utils.files import home_folder
from tests.support import stand_in_build, write_files

EDIT = "echo 'x = 2' > main.py; echo edited"


def purge(tree):
    for path in (home_folder("trees") / tree.digest).iterdir():
        path.unlink()


def run_with(job, action):
    """Runs the job, and does `action` once the agent has said that it has edited."""
    pending = [action]
    return job.run(Lease("worker", log=lambda text: "edited" in text and pending and pending.pop()()))


def test_the_patch_is_right_though_the_cached_codebase_was_purged_meanwhile(bench):
    undisturbed, job = bench.run(EDIT), bench.job(EDIT)

    assert bench.patch(run_with(job, lambda: purge(job.task.codebase))) == bench.patch(undisturbed)


def test_an_attempt_whose_own_folder_was_purged_does_not_count(bench, tmp_path):
    job = bench.job(EDIT, folder=str(write_files(tmp_path / "mine", {"helper.sh": ""})))

    with pytest.raises(InfrastructureError, match="during the run"):
        run_with(job, lambda: purge(job.folder))


@pytest.mark.parametrize("executes", [True, False])
def test_a_lost_asset_voids_only_an_attempt_that_was_given_it(bench, executes):
    job, lose = bench.job(EDIT, allow_execution=executes), (bench.task_folder / "assets/weights/w.txt").unlink

    with pytest.raises(InfrastructureError, match=r"w\.txt") if executes else contextlib.nullcontext():
        assert "+x = 2" in bench.patch(run_with(job, lose))


def test_an_attempt_whose_environment_lost_a_file_does_not_count(bench, monkeypatch):
    tool = stand_in_build(monkeypatch, agent_setup)

    with pytest.raises(InfrastructureError, match="environment has lost"):
        run_with(bench.job(EDIT, allow_execution=True), tool.unlink)


def test_a_file_that_is_added_to_its_folder_does_no_harm(bench, tmp_path):
    job = bench.job(EDIT, folder=str(write_files(tmp_path / "mine", {"helper.sh": ""})))

    assert "+x = 2" in bench.patch(run_with(job, (home_folder("trees") / job.folder.digest / "log").touch))


def test_an_attempt_that_exits_0_on_a_full_disk_does_not_count(bench, monkeypatch):
    def fill():
        monkeypatch.setattr(machine_checks, "room_at", lambda _: Room(0, 0))

    with pytest.raises(InfrastructureError, match="the disk of"):
        run_with(bench.job(EDIT), fill)


def test_a_patch_does_not_fail_on_a_codebase_that_was_purged_as_it_was_applied(bench, monkeypatch):
    task, patch, apply_patch = bench.job(EDIT).task, bench.run(EDIT).patch, apply.apply_patch

    def after_a_purge(*arguments):
        shutil.rmtree(arguments[1])
        return apply_patch(*arguments)

    with monkeypatch.context() as changed, pytest.raises(InfrastructureError):
        changed.setattr(apply, "apply_patch", after_a_purge)
        apply.store_application(bench.store, "key", task, patch)

    assert apply.store_application(bench.store, "key", task, patch).failure is None
