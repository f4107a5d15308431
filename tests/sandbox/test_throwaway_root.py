"""`sudo` in a sandbox: as root, and as an ordinary user with a real Docker."""

import os
import re
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path

import pytest
from support.box import until
from support.engines import SMALL
from support.users import as_user

NOTICE = "The job has a throwaway root"


@pytest.fixture
def name():
    """A name that nothing on this machine has."""
    return f"stoker-test-{uuid.uuid4().hex}"


@pytest.fixture
def models():
    """A folder of the host that every user may write to, outside the temporary ones."""
    if os.geteuid():
        pytest.skip("needs root")
    with tempfile.TemporaryDirectory(dir="/var/cache") as folder:
        os.chmod(folder, 0o777)
        yield Path(folder)


def build_package(box, name):
    if not shutil.which("apt-get"):
        pytest.skip("needs apt-get")
    control = f"Package: {name}\nVersion: 1\nArchitecture: all\nMaintainer: test\nDescription: test\n"
    box.write("DEBIAN/control", control, folder := box.top / "package")
    box.write(f"usr/bin/{name}", "#!/bin/sh\necho installed", folder).chmod(0o755)
    subprocess.run(["dpkg-deb", "--build", folder, box.repo / "tool.deb"], check=True, capture_output=True)


def test_a_job_installs_a_package_and_the_host_is_unchanged(docker_box, become, name, models):
    box = docker_box
    build_package(box, name)
    box.write("stoker.toml", f'[runners."*"]\nkeep = ["~/kept"]\nenv = {{ HF_HOME = "{models}" }}')
    box.steps(f"""
        - uses: actions/checkout@v4
        - run: |
            echo early > /opt/{name}
            sudo dpkg --install tool.deb; mark $({name})
            echo piped | sudo tee /etc/{name} /{name} ~/kept/file
            sudo mkdir -p private/folder; sudo chmod 700 private
            export KEPT=kept
            mark $(sudo -E GIVEN=given sh -c 'echo $KEPT $GIVEN $PWD $PIP_CACHE_DIR') $(sudo sh -c 'echo $KEPT')
            mark $(sudo -u nobody id -un) $(sudo sh -c 'exit 7' || echo $?) $(timeout 0.5 sudo sleep 300 || echo $?)
            sudo unshare --mount true || mark no mounts
            for path in /dev /sys/fs/cgroup /proc/sys/kernel/hostname; do sudo test ! -w $path; done
            sudo touch /dev/shm/file; ls /dev/shm/file; [ $(sudo hostname) = $(hostname) ]
            touch $RUNNER_TOOL_CACHE/tool $HF_HOME/model; sudo rm $RUNNER_TOOL_CACHE/tool
            [ "$(sudo bash -c 'ulimit -x -n')" = "$(ulimit -x -n)" ]  # the first tells whose process it is
            echo 'exit 5' > plain; chmod +x plain
            mark $(for words in -B\\ ./plain --bogus\\ true -n -v; do sudo $words || echo $?; done)
            timeout -s INT 1 sudo sh -c 'sleep 300 & echo $! > pid; wait' || true
            while [ -e /proc/$(cat pid) ]; do sleep 0.02; done
            sudo test -s {box.store}/stoker.db || mark no store
            sudo sh -c 'docker run --rm -v /stoker/home:/home {SMALL} touch /home/seen'; ls ~/seen
            mark containers $(sudo docker ps -aq)
    """)
    become(box)
    assert box.run().text.count(f"] Notice: {NOTICE}") == 1
    assert box.marks == [
        "installed",
        "kept given /stoker/work/repo/repo",
        "nobody 7 124",
        "no mounts",
        "5 1 1",
        "no store",
        "containers",
    ]
    assert not any(Path(folder, name).exists() for folder in ("/", "/etc", "/opt", "/usr/bin"))
    assert subprocess.run(["dpkg", "--status", name], capture_output=True).returncode
    assert (box.home / "kept/file").read_text() == "piped\n"
    assert (box.store / "tools/tool").exists() and (models / "model").exists()
    assert box.leftovers() == []
    until(lambda: not box.engine.containers(), "the helper's container to go")


def test_a_script_or_an_action_gets_it_when_it_needs_it(docker_box, become, name):
    box = docker_box
    box.write("install.sh", f"sudo touch /opt/{name}; ls /opt/{name}; /bin/pwd")
    steps = f"[{{shell: bash, run: 'touch /opt/{name}'}}, {{shell: bash, run: sudo true}}]"
    box.write("set-up/action.yml", f"runs: {{using: composite, steps: {steps}}}")
    box.jobs("""
        script:
          steps:
            - uses: actions/checkout@v4
            - run: mark $(sh install.sh); mark $(/bin/pwd)
        action:
          steps: [uses: actions/checkout@v4, uses: ./set-up]
    """)
    become(box)
    assert box.run().text.count(f"] Notice: {NOTICE}") == 2
    assert box.marks == [f"/opt/{name} /stoker/work/repo/repo", "/stoker/work/repo/repo"]
    assert not Path("/opt", name).exists()


def test_the_setting_gives_it_without_any_sudo_and_exec_keeps_its_folder(box, name):
    if os.geteuid():
        pytest.skip("needs root")
    box.write("stoker.toml", '[runners."*"]\nsudo = "throwaway"')
    box.steps(f"- run: touch /usr/{name}")
    assert NOTICE in box.run().text
    assert not Path("/usr", name).exists()
    done = box.stoker("exec", "--gpus", 0, "--sandbox", "sh", "-c", f"sudo touch /usr/{name} made; /bin/pwd")
    assert (done.out, NOTICE in done.err) == (f"{box.repo}\n", True)
    assert (box.repo / "made").exists() and not Path("/usr", name).exists()


def test_mounting_a_folder_that_is_only_in_the_overlay_gives_a_warning(docker_box, name):
    box = docker_box
    mounts = f"--mount type=bind,src=/opt/{name},dst=/a -v /usr/share:/b -v $PWD:/c"
    box.steps(f"- run: sudo mkdir /opt/{name}; touch file; ! docker run --rm {mounts} {SMALL} true")
    assert re.findall(r"\] Warning: The container gets the host's (\S+):", box.run().text) == [f"/opt/{name}"]


def test_without_root_or_docker_sudo_is_refused_with_the_ways_out(box):
    box.steps("- run: sudo tidy")
    box.env["DOCKER_HOST"] = f"unix://{box.top}/no.sock"
    as_user(box)
    said = box.run(status=1).text
    assert "Stoker refused 'sudo tidy'" in said and "contrib/ubuntu-runner" in said and NOTICE not in said
