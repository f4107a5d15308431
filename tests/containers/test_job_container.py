"""Jobs with `container:`, against real engines."""

import json
import os
import select
import shutil
import signal
import termios
from contextlib import suppress
from pathlib import Path

import pytest
from support.box import until
from support.engines import FULL, SMALL, container, marking
from support.hosts import amd_host


def test_mounts_paths_and_variables(engine_box):
    box = engine_box
    box.engine.image(SMALL, "with-entrypoint", 'ENV PATH=/image:/usr/bin FROM_IMAGE=image\nENTRYPOINT ["false"]')
    box.write("sub/file", "content")
    box.write("data/input", "given", box.top)
    box.env |= {"ON_HOST": "leaked", "ASKED_FOR": "runners"}
    box.steps(
        """
        - uses: actions/checkout@v4
        - run: |
            mark $PWD $HOME $GITHUB_WORKSPACE $RUNNER_TEMP $RUNNER_TOOL_CACHE $GITHUB_EVENT_PATH
            mark $IN_WORKSPACE ${{ github.workspace }} ${{ runner.temp }}
            mark $(cat /data/input) $FROM_IMAGE $OWN $OVERRIDDEN $CI $(hostname) ${ON_HOST-unset} $ASKED_FOR $PATH
            grep -q refs/heads/main $GITHUB_EVENT_PATH; touch /data/input 2> /dev/null || mark read-only
            [ $(grep -c ${{ job.container.id }} /proc/self/mountinfo) -gt 0 ] && [ -n "${{ job.container.network }}" ]
            echo $GITHUB_WORKSPACE/tools >> $GITHUB_PATH; echo LATER=later >> $GITHUB_ENV; echo v=out >> $GITHUB_OUTPUT
          id: first
        - working-directory: sub
          run: |
            mark $PWD $PATH $LATER ${{ steps.first.outputs.v }} \\
              ${{ hashFiles(format('{0}/sub/*', github.workspace)) != '' }}
        - run: echo "::warning file=$PWD/sub/file,line=3::look"
        """,
        job=container(
            box,
            "with-entrypoint",
            env={"OWN": "own", "OVERRIDDEN": "container", "ASKED_FOR": ""},
            volumes=[f"{box.top}/data:/data:ro"],
            options='--hostname "inside"',
        )
        + "env: {IN_WORKSPACE: '${{ github.workspace }}/x', OVERRIDDEN: job}",
    )
    assert "sub/file:3" in box.run().text.replace("/__w/repo/repo/sub/file:3", "")
    assert box.marks == [
        "/__w/repo/repo /github/home /__w/repo/repo /__w/_temp /__t /github/workflow/event.json",
        "/__w/repo/repo/x /__w/repo/repo /__w/_temp",
        "given image own job true inside unset runners /image:/usr/bin",
        "read-only",
        "/__w/repo/repo/sub /__w/repo/repo/tools:/image:/usr/bin later out true",
    ]
    assert (box.engine.containers(), box.engine.networks(), box.leftovers()) == ([], [], [])


def command_lines():
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            yield path.read_bytes()


def test_any_variable_arrives_and_no_secret_is_in_a_command_line(engine_box):
    box, secret = engine_box, os.urandom(8).hex()
    odd = {
        "with-hyphen": " padded # 'é\" $HOME ",
        "LINES": "one\ntwo\n",
        "EMPTY": "",
        "DOCKER_HOST": "unix:///only/for/the/step",
        "HOME": "/tmp",
    }
    secrets = {"SECRET": "${{ secrets.S }}", "KEY": "key\n${{ secrets.S }}"}
    box.steps(
        f"""
        - run: |
            mark default ${{BASH_VERSION-sh}}
            echo LONG=$(head -c 100000 /dev/zero | tr '\\0' x) >> $GITHUB_ENV
        - shell: python3 {{0}}
          env: {json.dumps(odd | secrets)}
          run: |
            import json, os, subprocess
            subprocess.run(["mark", json.dumps([os.environ[name] for name in {[*odd, *secrets, "OWN"]}])])
            os.system(f"mark {{len(os.environ['LONG'])}}; mark waiting; await seen")
        """,
        job=container(box, box.engine.image(FULL), env={"OWN": "${{ secrets.S }}"}),
    )
    box.env["S"] = secret
    run = box.start("run", "--secret", "S")
    box.marked("waiting")
    assert not [line for line in command_lines() if secret.encode() in line]
    box.mark("seen")
    run.finish()
    assert box.marks[0] == "default sh"
    assert json.loads(box.marks[1]) == [*odd.values(), secret, f"key\n{secret}", secret]
    assert box.marks[2] == "100000"


def test_a_cancel_reaches_the_steps_whole_group(engine_box):
    box = engine_box
    box.steps(
        """
        - run: |
            sleep 300 > /dev/null 2>&1 &
            echo $! > earlier
        - run: |
            idle='while :; do sleep 0.1; done'
            sh -c "trap 'mark child ended; exit' TERM; mark started; $idle" 2> /dev/null &
            exec env -i PATH=$PATH sh -c "trap 'mark interrupted; exit' INT; mark armed; $idle"
        - if: always()
          run: grep -q sleep /proc/$(cat earlier)/cmdline && mark the earlier process lives
        """,
        job=container(box),
    )
    run = box.start("run")
    box.marked("started")
    box.marked("armed")
    run.process.send_signal(signal.SIGINT)
    run.finish(130)
    assert box.marks[2:] == ["interrupted", "child ended", "the earlier process lives"]
    assert box.engine.containers() == []


def test_a_step_that_ignores_signals_is_killed_at_its_time_limit(docker_box):
    box = docker_box
    box.write("stoker.toml", "[runners.ubuntu-latest]\ncancel_grace = 0.1")
    box.steps(
        """
        - run: trap '' INT TERM; sleep 301
          timeout-minutes: 0.01
          continue-on-error: true
        - run: mark $(ps -o args | grep -c '^sleep 301' || true)
        """,
        job=container(box, options="--user 1234"),
    )
    assert "timed out" in box.run().text
    assert box.marks == ["0"]


def test_missing_program_or_folder_is_named(docker_box):
    box = docker_box
    box.steps(
        """
        - {shell: bash, run: mark never, continue-on-error: true}
        - {working-directory: missing, run: mark never, continue-on-error: true}
        - run: exit 7
        """,
        job=container(box),
    )
    text = box.run(status=1).text
    assert "cannot start bash; is it installed in the job's container?" in text
    assert "cannot enter the working directory /__w/repo/repo/missing" in text
    assert "exit code 7" in text
    assert box.marks == []


def test_a_container_that_stops_midway(docker_box):
    box = docker_box
    box.steps("- run: mark started; await never", job=container(box))
    run = box.start("run")
    box.marked("started")
    box.engine("kill", *box.engine.containers())
    assert "the job's container has stopped" in run.finish(1).text


def test_the_engines_socket_is_mounted_unless_it_is_turned_off(docker_box):
    box = docker_box
    box.steps("- run: test -S /var/run/docker.sock && mark socket || mark none", job=container(box))
    box.run()
    box.write("stoker.toml", "[containers]\nsocket = false")
    box.run()
    assert box.marks == ["socket", "none"]


def test_plain_job_runs_in_the_runner_image_with_its_gpus(docker_box):
    box = docker_box
    amd_host(box.host, 2)
    box.write("stoker.toml", f'[runners.lab]\ngpus = 1\nimage = "{box.engine.image(FULL)}"\nkeep = ["models"]')
    box.write("models/weights", "kept", box.home)
    box.steps(
        """
        - env: {OPTION: '--in=${{ github.workspace }}'}
          run: |
            [[ -d ${OPTION#--in=} ]]
            echo $PWD $(ls /dev/kfd /dev/dri/*) $STOKER_GPUS ${ROCR_VISIBLE_DEVICES-unset} $(cat ~/models/weights)
        """,
        job="runs-on: lab",
    )
    assert "/__w/repo/repo /dev/dri/renderD128 /dev/kfd renderD128 unset kept" in box.run().text


def test_a_whole_container_from_an_expression_or_none(docker_box):
    box = docker_box
    legs = [{"box": ""}, {"box": {"image": f"docker://{SMALL}", "volumes": marking(box)}}]
    job = f"strategy: {{matrix: {{include: {json.dumps(legs)}}}}}\ncontainer: ${{{{ matrix.box }}}}"
    box.steps("- run: mark ${{ job.container.id != '' }} $(echo $PWD | cut -c-4)", job=job)
    box.run()
    assert sorted(box.marks) == ["false /sto", "true /__w"]


@pytest.mark.parametrize(
    ("keys", "status", "words"),
    [
        ({"options": "--no-such-option 1"}, 1, "unknown flag: --no-such-option"),
        ({"options": "--user nobody-here"}, 1, "check --user"),
        ({"options": "--device /dev/absent-card"}, 3, "check that this machine has the device"),
    ],
)
def test_start_failure_is_attributed_to_the_workflow_or_the_machine(engine_box, keys, status, words):
    engine_box.steps("- {if: always(), run: mark never}", job=container(engine_box, **keys))
    assert words in engine_box.run(status=status).text
    assert (engine_box.marks, engine_box.engine.containers(), engine_box.engine.networks()) == ([], [], [])


def test_shell_on_failure(docker_box):
    box = docker_box
    box.steps("- {run: touch evidence; exit 1, env: {X: step}}", job=container(box, box.engine.image(FULL)))
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (30, 120))
    box.launcher = ["sh", "-c", 'exec "$@" <>"$0" >&0 2>&0', os.ttyname(theirs), *box.launcher]
    run, screen = box.start("run", "--shell-on-failure"), bytearray()

    def read():
        while select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 65536))
        return screen

    until(lambda: b"stoker:repo" in read())
    os.write(ours, b"mark $X $PWD $(ls); exit\n")
    until(lambda: read() and run.process.poll() is not None)
    os.close(ours)
    os.close(theirs)
    run.finish(1)
    assert (box.marks, box.engine.containers()) == (["step /__w/repo/repo evidence"], [])


def test_docker_in_the_job_container_is_restricted_to_the_job(docker_box):
    box = docker_box
    amd_host(box.host, 2)
    box.engine("run", "-d", "--name", "server", SMALL, "sleep", "300")
    box.steps(
        f"""
        - run: |
            docker run -d --name server --device /dev/dri {SMALL} sleep 300
            mark $(docker ps --format '{{{{.Names}}}}' | sort) $(docker exec server ls /dev/dri)
            mark $(echo "it's piped" | docker exec -i server cat)
            docker rm -f server; docker inspect --type container server > /dev/null || mark status $?
            docker run -d {SMALL} sleep 300
        """,
        job="runs-on: gpu-1\n"
        + container(box, box.engine.image(FULL), volumes=[f"{shutil.which('docker')}:/usr/bin/docker:ro"]),
    )
    box.run()
    assert box.marks == ["job server renderD128", "it's piped", "status 1"]
    assert box.engine.containers() == ["server"]
