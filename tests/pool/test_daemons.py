"""`rexflow scheduler` and `rexflow worker`, as separate processes."""

import signal
import socket
import threading
from dataclasses import dataclass
from pathlib import Path

import pandas
import pytest

from rexflow.core.errors import InfrastructureError
from rexflow.core.resources import ResourceRequest
from rexflow.pool.client import open_pool
from rexflow.pool.settings import PoolSettings
from tests.pool.works import Calling, Gated, double_bookings
from tests.support import SANDBOX, SOLVED, free_ports, make_task, rexflow
from tests.waiting import wait_until

GPU = ResourceRequest(gpus=1)


@dataclass
class Site:
    python: object
    port: int

    @property
    def settings(self):
        return PoolSettings(scheduler=f"127.0.0.1:{self.port}")

    def scheduler(self):
        process = self.python("-m", "rexflow", "scheduler", "--host", "127.0.0.1", "--port", self.port)
        assert process.stdout.readline() == f"tcp://127.0.0.1:{self.port}\n"
        return process

    def worker(self, name, *options):
        address = self.settings.scheduler
        return self.python("-m", "rexflow", "worker", "--scheduler", address, "--name", name, *options)


@pytest.fixture
def site(python):
    return Site(python, *free_ports(1))


def wait_for_workers(pool, *names):
    wait_until(lambda: sorted(worker.machine.name for worker in pool.workers()) == sorted(names))


def sicken_first_device(folder: Path):
    def run(lease):
        if not list(folder.glob("*.sick")):
            (folder / f"{lease.devices[0].id}.sick").touch()
            lease.check_devices()
            return "the failure was blamed on the agent"
        return lease.devices[0].id

    return Calling("sickens", run)


def test_sick_devices_are_set_aside_unnoticed_and_none_is_held_twice(site, threads, tmp_path):
    probe = f'cd "{tmp_path}"; echo Xid 79; test ! -e $CUDA_VISIBLE_DEVICES.sick'
    (tmp_path / "0.sick").touch()
    site.worker("a", "--gpus", "0,1,2", "--probe", probe, "--recheck", "0.1s")
    site.scheduler()
    with open_pool(site.settings) as pool:
        works = [Gated(tmp_path, str(n), seconds=0.01) for n in range(30)]
        futures = [
            threads.submit(pool.run, w, ResourceRequest(gpus=n % 3), owner="a") for n, w in enumerate(works)
        ]
        runs = [future.result() for future in futures]
        assert [len(ran.devices) for ran in runs] == [n % 3 for n in range(30)]
        assert {device for ran in runs for device in ran.devices} == {"1", "2"}
        assert double_bookings(runs) == [] and all(len(work.noted("runs")) == 1 for work in works)
        assert pool.workers()[0].faults["0"].reason == "the probe exited with 1: Xid 79"

        (tmp_path / "0.sick").unlink()
        wait_until(lambda: not pool.workers()[0].faults)
        starts = []
        device = pool.run(sicken_first_device(tmp_path), GPU, owner="a", on_start=lambda: starts.append(1))
        assert (device, starts, list(pool.workers()[0].faults)) == ("1", [1], ["0"])


@pytest.mark.full
def test_workers_on_one_machine_take_turns_and_leave_in_three_ways(site, threads, tmp_path, capfd):
    workers = {name: site.worker(name, "--gpus", "0") for name in "abc"}
    site.scheduler()
    with open_pool(site.settings) as pool:
        wait_for_workers(pool, *workers)
        futures = [threads.submit(pool.run, Gated(tmp_path, str(n), 0.05), GPU, owner="a") for n in range(4)]
        assert double_bookings([future.result() for future in futures]) == []

        def start(key):
            work, started = Gated(tmp_path, key), threading.Event()
            future = threads.submit(pool.run, work, GPU, owner="a", on_start=started.set)
            wait_until(started.is_set)
            return work, future, work.wait_until("runs")[0]

        _, future, name = start("killed")
        workers.pop(name).kill()
        error = future.exception()
        assert (type(error), error.worker, error.devices) == (InfrastructureError, name, ("0",))

        work, future, name = start("drained")
        draining = site.worker(name, "--drain")
        wait_until(lambda: any(worker.draining for worker in pool.workers()))
        assert pool.run(Gated(tmp_path, "meanwhile", 0), ResourceRequest(), owner="a").worker != name
        work.open_gate()
        assert (future.result().worker, workers.pop(name).wait(), draining.wait()) == (name, 0, 0)

        work, future, name = start("interrupted")
        workers[name].send_signal(signal.SIGINT)
        assert type(future.exception()) is InfrastructureError and work.noted("cancelled")
        assert workers[name].wait() == 0
    assert "Traceback" not in capfd.readouterr().err


def test_work_outlives_its_scheduler_and_sigterm_lets_it_finish(site, threads, tmp_path, capfd):
    worker, scheduler, work = site.worker("a"), site.scheduler(), Gated(tmp_path, "a")
    with open_pool(site.settings) as pool:
        future = threads.submit(pool.run, work, ResourceRequest(), owner="a")
        work.wait_until("runs")
        scheduler.kill()
        scheduler.wait()  # or the next request may still reach its port, and fail there
        assert type(future.exception()) is InfrastructureError

        joined = threading.Event()
        future = threads.submit(pool.run, work, ResourceRequest(), owner="a", on_start=joined.set)
        scheduler = site.scheduler()
        wait_until(joined.is_set)
        worker.terminate()
        wait_until(lambda: pool.workers()[0].draining)
        work.open_gate()
        assert (future.result().worker, work.noted("runs"), worker.wait()) == ("a", ["a"], 0)
    scheduler.terminate()
    assert scheduler.wait() == 0 and "Traceback" not in capfd.readouterr().err


@pytest.mark.full
def test_a_gpu_that_fails_under_an_experiment_changes_no_verdict(site, prefect_server, tmp_path):
    solution = f"case $CUDA_VISIBLE_DEVICES in *0*) echo 'CUDA error'; exit 1;; esac\nsleep 0.1\n{SOLVED}"
    for gpus in range(3):
        make_task(tmp_path / "suite" / f"needs-{gpus}", solution=solution, execution={"gpus": gpus})
    passes_once_on_0 = f'test $CUDA_VISIBLE_DEVICES != 0 || mkdir "{tmp_path}/probed"'
    site.worker("a", "--gpus", "0,1,2", "--probe", passes_once_on_0)
    site.scheduler()
    options = ("--seeds", "0,1,2", "--sandbox", SANDBOX, "--scheduler", site.settings.scheduler)
    run = rexflow("run", tmp_path / "suite", "--agent", "gold", "--results", tmp_path / "results", *options)
    assert run.returncode == 0, run.stderr

    units = pandas.read_parquet(tmp_path / "results" / "units")
    assert list(units.outcome) == ["success"] * 9
    assert all(unit.task == f"needs-{len(unit.devices)}" for unit in units.itertuples())
    times = units.rename(columns={"started_at": "start", "finished_at": "end"})
    assert double_bookings(list(times.itertuples())) == []
    with open_pool(site.settings) as pool:
        assert list(pool.workers()[0].faults) == ["0"]


@pytest.mark.full
def test_a_plain_dask_scheduler_serves_as_well(site, tmp_path):
    listening = ("--host", "127.0.0.1", "--port", site.port, "--dashboard-address", "127.0.0.1:0")
    site.python("-m", "dask", "scheduler", *listening, "--no-dashboard")
    site.worker("a")
    wait_until(lambda: is_listening(site.port))
    with open_pool(site.settings) as pool:
        assert pool.run(Gated(tmp_path, "a", 0), ResourceRequest(), owner="a").worker == "a"


@pytest.mark.full
def test_a_frozen_worker_is_given_up_on(site, threads, tmp_path):
    worker, work = site.worker("a"), Gated(tmp_path, "a")
    variables = {"DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL": "5s"}
    listening = ("--host", "127.0.0.1", "--port", site.port)
    site.python("-m", "rexflow", "scheduler", *listening, variables=variables).stdout.readline()
    with open_pool(site.settings) as pool:
        joined = threading.Event()
        future = threads.submit(pool.run, work, ResourceRequest(), owner="a", on_start=joined.set)
        wait_until(joined.is_set)
        worker.send_signal(signal.SIGSTOP)
        assert type(future.exception()) is InfrastructureError
        worker.send_signal(signal.SIGCONT)
        wait_for_workers(pool, "a")
        assert [running.key for running in pool.workers()[0].running] == ["a"]


def is_listening(port):
    with socket.socket() as attempt:
        return attempt.connect_ex(("127.0.0.1", port)) == 0
