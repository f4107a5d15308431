"""Service containers, against real engines."""

import json
from functools import partial

from support.engines import POOL, SMALL, container

SERVE = 'sh -c "sleep 1; echo $GREETING > /tmp/index.html; echo now serving; exec httpd -f -h /tmp"'
SERVE_AT_ONCE = SERVE.replace("sleep 1; ", "")
HEALTH = '--health-cmd "wget -qO- 127.0.0.1" --health-interval 300ms --health-retries 300'


def services(**keys):
    web = {"image": SMALL, "command": SERVE, "options": HEALTH, "env": {"GREETING": "hello"}} | keys
    return f"services: {json.dumps({'web': web, 'absent': {'image': ''}})}\n"


def test_steps_in_a_container_reach_a_healthy_service_by_name(docker_box):
    box = docker_box
    known = "${{ job.services.web.network == job.container.network }} ${{ job.services.absent }}"
    box.steps(f"- run: mark $(wget -qO- web) {known}", job=container(box) + services())
    box.run()
    assert box.marks == ["hello true"]
    assert "now serving" in box.stoker("logs").text
    assert (box.engine.containers(), box.engine.networks()) == ([], [])


def test_steps_on_the_host_reach_it_by_its_port(engine_box):
    box = engine_box
    box.steps(
        f"""
        - run: |
            mark $(busybox wget -qO- 127.0.0.1:${{{{ job.services.web.ports[80] }}}})
            mark $({box.engine.name} exec ${{{{ job.services.web.id }}}} cat /tmp/index.html)
            mark $({box.engine.name} run --rm --network ${{{{ job.container.network }}}} {SMALL} wget -qO- web)
        """,
        job=services(ports=[80]),
    )
    box.run()
    assert box.marks == ["hello"] * 3


def test_jobs_that_want_one_port_take_turns_unless_they_run_in_a_container(docker_box):
    box = docker_box
    fetch, web = "mark $(busybox wget -qO- 127.0.0.1:8080)", partial(services, ports=["8080:80"], command=SERVE_AT_ONCE)
    box.steps(f"- run: {fetch}; await go", job=web(env={"GREETING": "first"}), name="first.yml")
    box.steps(f"- run: {fetch}", job=web(env={"GREETING": "second"}), name="second.yml")
    box.steps("- run: mark $(wget -qO- web)", job=container(box) + web(), name="inside.yml")
    first = box.start("run", ".github/workflows/first.yml")
    box.marked("first")
    second = box.start("run", ".github/workflows/second.yml")
    second.wait_for_output("Waiting for port 8080")
    box.run(".github/workflows/inside.yml")
    box.mark("go")
    first.finish()
    second.finish()
    assert box.marks == ["first", "hello", "go", "second"]


def test_an_unhealthy_service_fails_the_job_and_shows_its_log(engine_box):
    box = engine_box
    check = '--health-cmd "test -e /tmp/said && echo not ready; test ! -e /tmp/said -a 1 = 2" --health-interval 300ms'
    command = '-c "echo out of luck; touch /tmp/said; sleep 300"'
    box.steps(
        "- run: mark never", job=services(entrypoint="sh", command=command, options=f"{check} --health-retries 2")
    )
    text = box.run(status=1).text
    assert "the service 'web' is unhealthy" in text
    assert "out of luck" in text
    assert (box.marks, box.engine.containers()) == ([], [])


def test_a_job_waits_for_a_network_only_if_other_jobs_have_them(docker_box):
    box = docker_box
    box.steps("- run: mark ran", job=container(box))
    box.engine("network", "create", f"--subnet={POOL}", "users")
    assert "default-address-pools" in box.run(status=3).text
    box.engine.clear()
    box.engine("network", "create", f"--subnet={POOL}", "--label=stoker.job=another", "anothers")
    run = box.start("run")
    run.wait_for_output("Waiting for a network")
    box.engine("network", "rm", "anothers")
    run.finish()
    assert box.marks == ["ran"]


def test_the_wait_for_health_can_be_cancelled(docker_box):
    box = docker_box
    box.steps("- run: mark never", job=services(command="sleep 300"))
    run = box.start("run")
    run.wait_for_output("Waiting for the service 'web'")
    run.process.terminate()
    run.finish(130)
    assert (box.marks, box.engine.containers()) == ([], [])
