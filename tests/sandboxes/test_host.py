import sys
from pathlib import Path

import pytest

from rexflow.sandboxes.host import host_runtime, interpreter_folders
from tests.sandboxes.rig import make_rig
from tests.support import write_files


@pytest.mark.parametrize("kind", ["process", "bubblewrap"])
def test_python_is_rexflows_own_interpreter(kind, tmp_path):
    ran = make_rig(kind, tmp_path).run("python -c 'import sys; print(sys.prefix)'")
    assert ran.lines == [sys.prefix]


def test_an_interpreter_of_another_name_answers_to_python(tmp_path, monkeypatch):
    interpreter = write_files(tmp_path / "bin", {"python3.99": '#!/bin/sh\necho own "$@"'}) / "python3.99"
    interpreter.chmod(0o755)
    rig = make_rig("process", tmp_path)
    monkeypatch.setattr(sys, "executable", str(interpreter))
    assert rig.run("python a", "python3 b", runtime=host_runtime()).lines == ["own a", "own b"]


def test_links_to_an_interpreter_bring_in_its_installation_and_no_more(tmp_path):
    links = {
        "venv/bin/python": tmp_path / "local/bin/python",
        "local/bin/python": Path("../../real/bin/python"),
    }
    write_files(tmp_path, links | {"real/bin/python": "", "real/lib/python3.11/os.py": ""})
    assert list(interpreter_folders(tmp_path / "venv/bin/python")) == [
        tmp_path / "local/bin",
        tmp_path / "real",
    ]


def test_a_socket_fits_in_tmpdir_however_long_the_homes_path_is(tmp_path, monkeypatch):
    monkeypatch.setenv("REXFLOW_HOME", str(tmp_path / ("long" * 30)))
    manager = "python -c 'import multiprocessing; multiprocessing.Manager().shutdown()'"

    (folder,) = make_rig("process", tmp_path).run(manager, 'echo "$TMPDIR"').lines

    assert not Path(folder).parent.is_symlink()
