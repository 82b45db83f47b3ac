"""Wall time per trivial unit, two at a time, from the first unit's start to the end of the command.

A unit applies its own patch, runs a one-line script and has its number checked. The rows on Docker need a
local image with bash and git, named by REXFLOW_TEST_IMAGE.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.peers import Unavailable, harbor, inspect_ai
from benchmarks.rig import Rig, open_rig, show
from rexflow.utils.files import home
from tests.support import ORIGINAL, SOLVED, make_task, patch_to

SLOTS = 2


def shell_loop(folder: Path, units: int, image: str | None) -> float:
    (folder / "repo").mkdir()
    (folder / "repo/run_final.sh").write_text(ORIGINAL)
    for number in range(units):
        (folder / f"{number}.patch").write_text(patch_to(f"# {number}\n{SOLVED}"))
    docker = (
        f'docker run --rm --network none -v "$PWD:/stage" -w /stage {shlex.quote(image)}' if image else ""
    )
    unit = (
        f'cp -r repo $0 && cd $0 && git apply ../$0.patch && {docker} bash -e run_final.sh | grep -q "0[.]5"'
    )
    began = time.monotonic()
    numbers = "\n".join(map(str, range(units)))
    subprocess.run(
        ["xargs", f"-P{SLOTS}", "-n1", "bash", "-c", unit], input=numbers, text=True, cwd=folder, check=True
    )
    return (time.monotonic() - began) / units


def floor(rig: Rig, units: int) -> float:
    """In a process of its own, as the command is, so that Prefect gets the rig's settings."""
    command = [sys.executable, "-m", "benchmarks.floor", str(rig.folder), str(units), str(SLOTS)]
    return float(subprocess.check_output(command))


def rexflow(rig: Rig, units: int, sandbox: str, **tables: object) -> float:
    make_task(rig.folder / sandbox / "toy", **tables)
    rig.time("run", sandbox, "--agent=gold", "--sandbox", sandbox)  # prepares the environment
    timing = rig.time(
        "run", sandbox, *rig.submissions({"toy": ""}, units), "--sandbox", sandbox, "--name", sandbox
    )
    assert rig.recorded_steps(sandbox) == 4 * units + 1
    return (timing.ended - rig.units(sandbox).start.min()) / units


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--units", type=int, default=200)
    parser.add_argument("--harbor-units", type=int, default=20, help="fewer, as each takes seconds")
    parser.add_argument("--no-peers", action="store_true")
    chosen, image = parser.parse_args(), os.environ.get("REXFLOW_TEST_IMAGE")
    os.environ.setdefault("REXFLOW_BENCH_TOOLS", str(home() / "peers"))

    with open_rig() as rig:

        def scratch() -> Path:
            return Path(tempfile.mkdtemp(dir=rig.folder))

        show("Shell loop, no isolation", f"{shell_loop(scratch(), chosen.units, None):.3f} s")
        if image:
            show("Shell loop with docker run", f"{shell_loop(scratch(), chosen.units, image):.3f} s")
        with rig.up("--workers", SLOTS):
            show("rexflow, bubblewrap", f"{rexflow(rig, chosen.units, 'bubblewrap'):.3f} s")
            show("Four empty Prefect steps and bubblewrap", f"{floor(rig, chosen.units):.3f} s")
            if image:
                show(
                    "rexflow, Docker",
                    f"{rexflow(rig, chosen.units, 'docker', environment={'image': image}):.3f} s",
                )
        if not image:
            return show("Docker and the peers", "left out: set REXFLOW_TEST_IMAGE")
        peers = [("Inspect", inspect_ai, chosen.units), ("Harbor", harbor, chosen.harbor_units)]
        for name, peer, units in [] if chosen.no_peers else peers:
            try:
                figure = f"{peer.seconds_per_unit(scratch(), units, SLOTS, image):.3f} s"
            except Unavailable as reason:
                figure = f"left out: {reason}"
            show(f"{name} {peer.VERSION}, {peer.SANDBOX}, {units} units", figure)
    return None


if __name__ == "__main__":
    main()
