"""The least that a unit can cost: four Prefect steps that log a line, one of which starts a sandbox.

There is no store, pool, patch or grading. `overhead` runs this in its rig, while `rexflow up` is running.
"""

import contextvars
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.rig import Rig
from rexflow.evaluation.context import Progress
from rexflow.jobs.experiment import PIPELINES
from rexflow.prefect_support.compat import holding_first_states
from rexflow.prefect_support.connection import connected
from rexflow.sandboxes.host import host_runtime
from rexflow.sandboxes.launch import Launch
from rexflow.sandboxes.registry import get_sandbox
from rexflow.utils.processes import tune_gc
from tests.support import SOLVED, wait_for, write_files


def seconds_per_unit(rig: Rig, units: int, slots: int) -> float:
    from prefect import flow, get_run_logger, task
    from prefect.cache_policies import NO_CACHE

    stage = write_files(rig.folder / "floor", {"run_final.sh": SOLVED})
    launch = Launch(["bash -e run_final.sh"], stage, host_runtime(), mounts=[PIPELINES])
    sandbox, slot = get_sandbox("bubblewrap"), threading.Semaphore(slots)

    @task(task_run_name="{name} floor", cache_policy=NO_CACHE)
    def step(name: str) -> None:
        get_run_logger().info("Done.")
        if name == "execute":
            with slot:
                assert sandbox.run(launch, lambda *_: None).code == 0

    def unit() -> None:
        for name in ("generate", "apply", "execute", "compare"):
            step(name)

    @flow(flow_run_name="floor")
    def floor() -> float:
        began = time.monotonic()
        with holding_first_states(), ThreadPoolExecutor(2 * slots) as threads:
            for running in [threads.submit(contextvars.copy_context().run, unit) for _ in range(units)]:
                running.result()
            step("aggregate")
        wait_for(lambda: rig.recorded_steps("floor") == 4 * units + 1, pause=0.05)
        return (time.monotonic() - began) / units

    return floor()


if __name__ == "__main__":
    tune_gc()
    with connected(Progress()):
        print(seconds_per_unit(Rig(Path(sys.argv[1])), *map(int, sys.argv[2:])))
