"""What the isolating sandboxes show of the host, beyond the conformance suite."""

import socket
from pathlib import Path

import psutil
import pytest

import rexflow
from rexflow.sandboxes.launch import Exit, Mount
from tests.sandboxes.rig import make_rig
from tests.waiting import wait_until

CONNECT = "exec 3<>/dev/tcp/127.0.0.1/{port}"


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


@pytest.mark.parametrize("kind", ["bubblewrap", pytest.param("apptainer", marks=pytest.mark.full)])
def test_the_hosts_network_is_there_when_asked_for(kind, tmp_path, port):
    assert make_rig(kind, tmp_path).run(CONNECT.format(port=port), network=True).exit == Exit(0)


def test_the_repository_does_not_show(isolated):
    assert isolated.run(f"[ ! -e {__file__} ]").exit == Exit(0)


def test_rexflows_home_and_bundled_gold_are_always_hidden(isolated, own_home):
    examples = Path(rexflow.__file__).with_name("examples").resolve()
    mounts = [Mount(own_home.parent, "/above"), Mount(examples.parent, "/package")]
    assert isolated.run(f"ls -A /above/{own_home.name}", "ls -A /package/examples", mounts=mounts).lines == []


def test_settings_and_the_script_are_whole_and_read_only_and_leave_no_descriptor(tmp_path):
    rig, own = make_rig("bubblewrap", tmp_path), psutil.Process()
    files = "/etc/passwd /etc/hosts /etc/os-release /.rexflow/start.sh"
    looks = [f"for file in {files}; do [ -s $file ] && ! echo >>$file || exit 1; done", "cat /etc/os-release"]
    assert rig.run(*looks).lines == Path("/etc/os-release").read_text().splitlines()
    assert rig.run("ls /proc/self/fd").lines == ["0", "1", "2", "3"]  # the last is the folder that is listed
    long = "x" * 100_000  # more than a pipe holds
    assert rig.run(*looks[:1], f"echo {long}").lines == [long]
    with rig.running("touch started; sleep 100"):
        wait_until((rig.stage / "started").exists)
        wait_until(lambda: "/etc/ld.so.cache" not in {file.path for file in own.open_files()}, seconds=20)


def test_a_mount_takes_the_place_of_a_setting(isolated, tmp_path):
    (tmp_path / "own").write_text("mine")
    mounts = [Mount(tmp_path / "own", "/etc/services", writable=True)]
    assert isolated.run("cat /etc/services", "echo new >/etc/services", mounts=mounts).lines == ["mine"]
    assert (tmp_path / "own").read_text() == "new\n"
