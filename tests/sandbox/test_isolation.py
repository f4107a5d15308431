"""What a job's sandbox hides, what it leaves as it is, and what happens without one."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support.box import alive
from support.hosts import amd_host, outsider
from support.nvidia_hosts import NvidiaHost
from support.shared import SHARED, needs_shared
from support.users import USER, as_user

# Namespaces are switched off for one user namespace alone, in which the command is root.
WITHOUT_NAMESPACES = ["unshare", "-Ur", "sh", "-c", 'echo 0 > /proc/sys/user/max_pid_namespaces; exec "$@"', "sh"]


@needs_shared
def test_the_shared_cases_hold(box, become):
    become(box)
    stoker = Path(sys.executable).with_name("stoker")
    command = [sys.executable, SHARED / "tools/cases.py", SHARED / "cases/machine.toml", "--stoker", stoker]
    env = {name: value for name, value in box.env.items() if name != "STOKER_SYSROOT"}
    done = subprocess.run([*box.launcher, *command], env=env, cwd=box.top, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_job_that_kills_all_it_can_reaches_neither_its_neighbour_nor_its_worker(box, become):
    box.jobs("""
        killer:
          steps:
            - run: |
                await up
                [ $PPID = 1 ]  # so that nothing below is tried on the host
                (true &) ; sleep 0.2; mark zombies $(ps ax -o stat= | grep -c Z || true)
                mark pythons $(pgrep -cf 'pytho[n]' || true)
                kill -TERM 1; kill -KILL 1; sleep 300 & kill -KILL -1
            - run: mark killed $GITHUB_WORKSPACE $HOME $RUNNER_TEMP
        neighbour:
          steps:
            - run: |
                sleep 300 & mark up
                await killed $GITHUB_WORKSPACE $HOME $RUNNER_TEMP; kill -0 $!
    """)
    become(box)
    result = box.run("--jobs", 2)
    assert box.marks == [
        "up",
        "zombies 0",
        "pythons 0",
        "killed /stoker/work/repo/repo /stoker/home /stoker/work/_temp",
    ]
    assert result.text.count("that the job left") == 1
    assert "[neighbour] Ended 1 process that the job left" in result.text


def test_the_store_the_settings_and_the_keys_are_hidden_and_other_writes_last(box, become):
    key, private, settings = (box.write(name, "text", box.top) for name in ("key", "private/file", "given.toml"))
    settings.write_text(f'[sandbox]\nhide = ["{private.parent}"]\n[runners."*"]\nkeep = ["~/kept"]')
    hidden = [key, private, settings, box.store / "stoker.db", box.home / ".config/stoker/stoker.toml"]
    box.steps(f"""
        - run: |
            for file in {" ".join(map(str, hidden))}; do [ ! -s $file ]; done
            (touch {box.store}/new || echo new > {key}) 2>&- || mark refused
            touch {box.top}/written ~/kept/written $RUNNER_TOOL_CACHE/written
    """)
    become(box)
    box.run("--config", settings, env=box.env | {"STOKER_KEY_FILE": str(key)})
    assert all(path.stat().st_size for path in hidden)
    assert box.marks == ["refused"]
    assert all((folder / "written").exists() for folder in (box.top, box.home / "kept", box.store / "tools"))


def test_a_store_in_a_shared_folder_hides_only_its_own_entries(box):
    box.write("notes", "mine", box.store)
    box.steps(f"- run: cd {box.store}; cat notes > copy; [ ! -s stoker.db ]; [ -z $(ls logs) ]; touch tools/x")
    box.run()
    assert (box.store / "copy").read_text() == "mine"


def test_tmp_has_only_what_a_variable_names_and_built_in_actions_see_it(box):
    with tempfile.TemporaryDirectory(dir="/tmp") as named, tempfile.TemporaryDirectory(dir="/tmp") as other:
        box.steps(f"""
            - run: touch $DATA/seen $TMPDIR/mine; [ ! -e {other}/host ]; echo result > /tmp/report.txt
            - {{uses: actions/upload-artifact@v4, with: {{path: /tmp/report.txt, if-no-files-found: error}}}}
            - run: rm -r $DATA
        """)
        Path(other, "host").touch()
        box.run("--env", f"DATA={named}", env=box.env | {"TMPDIR": other})
        assert (os.listdir(named), os.listdir(other)) == (["seen"], ["host"])


def test_a_script_that_chooses_gpu_0_gets_its_own(box):
    host = NvidiaHost(box, 3)
    host.set(0, pid=os.getpid())
    look = (
        "mark $GITHUB_JOB $CUDA_VISIBLE_DEVICES $(CUDA_VISIBLE_DEVICES=0 cuda-gpus) $(cd $STOKER_SYSROOT/dev; ls nv*)"
    )
    box.jobs(f"""
        two:
          runs-on: h100-2gpu
          steps: [run: '{look}']
        none:
          steps: [run: '{look}']
    """)
    box.run()
    assert sorted(box.marks) == ["none nvidiactl", f"two 0,1 {host.ids[1]} nvidia1 nvidia2 nvidiactl"]


def test_terminals_and_devices_work_where_dev_is_replaced(box):
    """Here the GPUs' files are in /dev itself, which is a stand-in in a mount namespace."""
    if os.geteuid():
        pytest.skip("making device files needs root")
    make = """
        cd /dev; mount -t tmpfs -o mode=755 tmpfs /dev; mkdir /dev/pts /dev/shm; cp -a null zero ptmx fd /dev
        mount -c --bind pts /dev/pts; mount -t tmpfs tmpfs /dev/shm; touch /dev/nvidia0; cd "$OLDPWD"; exec "$@"
    """
    box.launcher = ["unshare", "--mount", "sh", "-ec", make, "sh"]
    del box.env["STOKER_SYSROOT"]
    as_user(box)
    script = f"{sys.executable} -c 'import os; os.ttyname(os.openpty()[1])' && head -c1 /dev/zero >/dev/null && ls /dev"
    listed = box.stoker("exec", "--gpus", 0, "--sandbox", "sh", "-c", script).out
    assert listed.split() == ["fd", "null", "ptmx", "pts", "shm", "zero"]


def test_ssh_reads_settings_that_root_s_settings_include(box):
    if not shutil.which("ssh") or os.geteuid():
        pytest.skip("needs ssh and root")
    box.write("ssh_config", "Include conf.d/*.conf", settings := Path(tempfile.mkdtemp(dir="/var/tmp")))
    box.write("conf.d/site.conf", "Port 2022", settings)
    settings.chmod(0o755)
    box.write("passwd", f"user:x:{USER}:{USER}::/:/bin/sh\n", settings)  # ssh does not start for an unknown user
    mounts = f"mount --bind {settings} /etc/ssh; mount --bind {settings}/passwd /etc/passwd"
    box.launcher = ["unshare", "--mount", "sh", "-ec", f'{mounts}; exec "$@"', "sh"]
    box.steps("- run: mark $(ssh -TG host | grep '^port ')")
    as_user(box)
    box.run()
    shutil.rmtree(settings)
    assert box.marks == ["port 2022"]


def test_a_step_can_run_stoker_whose_job_gets_a_sandbox_too(box):
    box.workflow(
        "on: push\njobs:\n  b: {runs-on: ubuntu-latest, steps: [run: 'mark $HOME; ! touch /new']}", "inner.yml"
    )
    box.steps(f"- uses: actions/checkout@v4\n- run: {sys.executable} -m stoker run inner.yml")
    as_user(box)
    box.run("w.yml")
    assert box.marks == ["/stoker-2/home"]


def test_exec_keeps_the_folder_and_the_status_and_passes_signals_on(box, become):
    amd_host(box.host, 3)
    outsider(box.host, os.getpid(), 0)
    script = """
        trap 'exit 7' USR1; sleep 300 & remember $!
        mark $PWD $HOME $ROCR_VISIBLE_DEVICES $(ls $STOKER_SYSROOT/dev/dri); mark up; wait
    """
    become(box)
    command = box.start("exec", "--gpus", 1, "--sandbox", "sh", "-c", script)
    box.marked("up")
    assert all(map(alive, box.remembered))
    command.process.send_signal(signal.SIGUSR1)
    assert "Ended 1 process " in command.finish(7).err
    assert (box.marks[0], box.leftovers()) == (f"{box.repo} {box.home} 0 renderD129", [])
    assert "cannot start there" in box.stoker("exec", "--gpus", 0, "--sandbox", "true", cwd="/tmp", status=2).err


def test_without_namespaces_the_log_and_doctor_say_what_enables_them(box):
    box.launcher = WITHOUT_NAMESPACES
    box.steps("- run: mark $HOME; ! sudo true")
    advice = "sudo sysctl user.max_pid_namespaces=15000"
    said = box.run().text
    assert "The job has no sandbox" in said and advice in said and "Stoker refused 'sudo true'" in said
    assert box.marks == [f"{box.store}/work/1/home"]
    assert advice in box.stoker("doctor").out
    assert advice in box.stoker("exec", "--gpus", 0, "--sandbox", "true", status=3).err
    box.write("stoker.toml", '[runners."*"]\nsandbox = "required"')
    assert advice in box.run(status=3).text
    assert len(box.marks) == 1
    box.stoker("doctor", status=1)


def test_the_real_sudo_means_no_sandbox_and_an_empty_image_means_the_host(box):
    box.steps("- run: mark $HOME", "strategy: {matrix: {image: ['']}}\ncontainer: ${{ matrix.image }}")
    assert "sandbox" not in box.run().text
    box.write("stoker.toml", '[runners."*"]\nnetwork = "private"')
    said = box.run("--allow-sudo").text
    assert "may use the real sudo, so it has no sandbox" in said and "has the host's network" in said
    assert box.marks == ["/stoker/home", f"{box.store}/work/1/home"]
