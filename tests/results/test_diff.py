"""What jobs record of their environment, and `stoker diff`, through the real command."""

import json
import subprocess
import sys

from support import image_registry, images
from support.engines import FULL, SMALL
from support.forks import finished, fork_server, propose
from support.hosts import amd_host

from stoker.store.results.last_pass import since_last_pass
from stoker.store.store import Store

INSTALL = """#!/bin/sh
# install PREFIX NAME-VERSION...
packages=$1/lib/python3.11/site-packages; shift
for package; do mkdir -p $packages/$package.dist-info; done
"""
ACTION = "runs: {using: composite, steps: [{shell: bash, run: 'true'}]}"
REPORT = '<testsuite><testcase name="kept"/>{}</testsuite>'


def changes(box, *runs):
    found = box.stoker("diff", *runs, "--json").json["environment"]
    return [(change["kind"], change["name"], change["before"], change["after"], change["place"]) for change in found]


def measure(box, seconds):
    samples = [{"name": "gemm", "unit": "s", "value": seconds}]
    box.write("expected/benchmark.txt", json.dumps(samples))


def test_two_runs_on_the_host(box):
    amd_host(box.host, 2)
    action, other = box.remote("acme/action", {"action.yml": ACTION}), box.remote("acme/data", {"a": ""})
    cloned = box.remote("acme/cloned", {"a": ""})
    box.command("install-into", INSTALL)
    box.write("versions", "torch-2.9.0 old_tool-1.0 hunter2-1", box.top)
    box.write("cuda/version.json", '{"cuda": {"version": "12.4.1"}}', box.top)
    box.steps(
        f"""
        - uses: actions/checkout@v4
        - uses: actions/checkout@v4
          with: {{repository: acme/data, path: data}}
        - uses: acme/action@main
        - run: test ! -e {box.top}/no-network
        - name: Install
          run: |
            git clone -q {cloned}
            mkdir .venv; echo 'version = 3.11.2' > .venv/pyvenv.cfg
            install-into .venv $(cat {box.top}/versions) own-0+$GITHUB_SHA
            echo '{{"url": "file://'$PWD'", "dir_info": {{}}}}' > $(echo .venv/lib/*/*/own-*)/direct_url.json
        - name: Test
          run: cp expected/junit.txt junit.xml; cp expected/benchmark.txt benchmark.json; ! grep -q fail junit.xml
        """,
        job=f"runs-on: gpu\nenv: {{CUDA_HOME: {box.top}/cuda}}",
    )
    box.write("expected/junit.txt", REPORT.format('<testcase name="broken"/><testcase name="gone"/>'))
    measure(box, 1.0)
    box.commit()
    secret = ("--secret", "TOKEN=hunter2")
    box.run(*secret)
    second = box.commit("Change \x1b[31mnothing")
    box.run(*secret)
    unchanged = box.stoker("diff", 1, 2, "--json").json
    assert [(commit["change"], commit["sha"]) for commit in unchanged["commits"]] == [("added", second)]
    assert (unchanged["environment"], unchanged["tests"], unchanged["notes"]) == ([], [], [])
    shown = box.stoker("show", 2, "--json")
    assert {"kind": "package", "name": "old-tool", "version": "1.0", "place": ".venv"} in shown.json["jobs"][0][
        "ran_with"
    ]
    assert "hunter2" not in shown.text
    assert "3 packages in .venv (torch 2.9.0)" in box.stoker("show", 2).out

    moved = [(box.git("rev-parse", "HEAD", folder=top), box.commit(folder=top)) for top in (cloned, other, action)]
    box.write("versions", "torch-2.10.0 hunter2-1", box.top)
    box.write("cuda/version.json", '{"cuda": {"version": "12.8.0"}}', box.top)
    box.write("expected/junit.txt", REPORT.format('<testcase name="broken"><failure message="no"/></testcase>'))
    measure(box, 1.5)
    box.run(*secret, status=1)
    assert changes(box, 2, 3) == [
        ("toolkit", "CUDA", "12.4.1", "12.8.0", ""),
        ("checkout", "acme/data", *moved[1], ""),
        ("checkout", str(cloned).strip("/"), *moved[0], ""),
        ("action", "acme/action", *moved[2], ""),
        ("package", "torch", "2.9.0", "2.10.0", ".venv"),
        ("package", "old-tool", "1.0", None, ".venv"),
    ]
    found = box.stoker("diff", 1, 3, "--json").json
    assert [commit["uncommitted"] for commit in found["commits"]] == [True, False]
    assert [(test["test"], test["change"]) for test in found["tests"]] == [
        ("broken", "newly_failing"),
        ("gone", "removed"),
    ]
    assert [(result["verdict"], result["change"]) for result in found["benchmarks"]] == [("regression", 0.5)]
    assert [step["after"]["outcome"] for step in found["steps"] if step["step"] == "Test"] == ["failure"]
    text = box.stoker("diff", 1, 3).out
    for words in ("Change nothing", "Uncommitted work in expected/", "torch went from 2.9.0 to 2.10.0 in .venv", "+50"):
        assert words in text

    (box.top / "no-network").touch()
    box.stoker("rerun", 3, *secret, status=1)
    attempts = box.stoker("diff", 3, 3, "--json").json
    assert (attempts["before"]["attempt"], attempts["commits"], attempts["environment"]) == (1, [], [])
    assert "packages in .venv were recorded in only one" in attempts["notes"][0]
    assert "only one run has a report" in attempts["notes"][1]
    assert "Run 1 is compared with itself" in box.stoker("diff", 1, 1).err
    assert "has no attempt 3" in box.stoker("diff", "3.1", "3.3", status=2).err
    assert "is not a run" in box.stoker("diff", "main", 1, "--json", status=2).json["error"]["message"]


def test_a_moved_tag_and_packages_in_a_container_that_a_step_starts_and_removes(docker_box):
    box = docker_box
    image = "127.0.0.1:5000/team/private:1"
    box.write("install", INSTALL)
    box.steps(
        f"""
        - uses: actions/checkout@v4
        - run: |
            echo sesame | docker login -u robot --password-stdin 127.0.0.1:5000
            docker run -dt -e PATH=/venv/bin:/usr/bin -v $PWD:/workspace --name tests {image} sh
        - run: |
            docker exec tests sh -c 'mkdir -p /venv/bin; touch /venv/bin/python /venv/pyvenv.cfg'
            docker exec tests sh /workspace/install /venv $PACKAGE
            docker kill tests; docker rm tests; docker rmi {image}
        - run: test $PACKAGE = triton-3.1
        """
    )
    box.commit()
    digests = []
    for padding, package, status in ((b"", "triton-3.1", 0), (bytes(512), "triton-3.2", 1)):
        layer = box.write("layer.tar", images.tarball(images.small).read_bytes() + padding, box.top)
        digests.append(
            image_registry.digest(image_registry.contents(layer.read_bytes())["/v2/team/private/manifests/1"])
        )
        command = [*box.launcher, sys.executable, image_registry.__file__, layer, "5000", "robot:sesame"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as registry:
            try:
                registry.stdout.readline()
                project = box.run("--env", f"PACKAGE={package}", status=status).json["runs"][0]["project"]
            finally:
                registry.kill()
    place = "the 127.0.0.1:5000/team/private container"
    assert changes(box, 1, 2) == [("image", image, *digests, ""), ("package", "triton", "3.1", "3.2", place)]
    with Store(box.store) as store:
        since = since_last_pass(store, store.observations.latest(project)[-1])
    assert since.sentence.startswith(f"Since the last pass (run 1, on the same commit), the image {image} moved from")


def test_a_job_container_with_a_service_and_the_images_of_actions_and_builds(docker_box):
    box = docker_box
    box.engine.image(FULL, "acme/python", files={"/usr/bin/install-into": INSTALL, "/usr/bin/python3.11": ""},
                     dockerfile="RUN ln -sf python3.11 /usr/bin/python3")  # fmt: skip
    box.engine.image(SMALL, "acme/service", 'CMD ["sleep", "600"]')
    box.jobs(
        f"""
        inside:
          container: acme/python
          services: {{helper: {{image: acme/service}}}}
          steps:
            - run: install-into /usr/local numpy-2.1.0
            - {{run: sleep 60, timeout-minutes: 0.005}}
        builder:
          steps:
            - run: echo 'FROM {SMALL}' | docker build -t built - && docker run --rm built true
            - uses: docker://{SMALL}
              with: {{args: 'true'}}
        """
    )
    box.run(status=1)
    inside, builder = (
        {(entry["kind"], entry["name"]): entry["version"] for entry in job["ran_with"]}
        for job in box.stoker("show", "--json").json["jobs"]
    )
    assert (inside["python", "Python"], inside["package", "numpy"]) == ("3.11", "2.1.0")
    for name in ("acme/python:latest", "acme/service:latest"):
        assert inside["image", name] == box.engine("image", "inspect", "--format={{.Id}}", name)
    assert [name for kind, name in builder if kind == "image"] == [f"{SMALL}:latest"]


def test_a_forks_job_is_read_inside_its_container(docker_box):
    box = docker_box
    script = "mkdir -p .venv/lib/python3.12/site-packages/jax-0.4.dist-info; echo 'version = 3.12.1' > .venv/pyvenv.cfg"
    box.steps(f'- run: "{script}"', head="on: pull_request")
    box.commit()
    with fork_server(box) as server:
        (run,) = propose(server)
        finished(server, run)
        (job,) = server.stoker("show", run, "--json").json["jobs"]
    assert [entry["name"] for entry in job["ran_with"] if entry["kind"] == "package"] == ["jax"]


def test_a_called_workflow_an_unfinished_run_and_runs_with_nothing_in_common(box):
    called = "on: workflow_call\njobs: {inner: {runs-on: ubuntu-latest, steps: [run: 'true']}}"
    shared = box.remote("acme/shared", {".github/workflows/test.yml": called})
    box.jobs("outer:\n  uses: acme/shared/.github/workflows/test.yml@main")
    box.steps("- run: mark began; await go", name="other.yml")
    box.commit()
    box.run("w.yml")
    moved = box.git("rev-parse", "HEAD", folder=shared), box.commit(folder=shared)
    box.run("w.yml")
    assert changes(box, 1, 2) == [("workflow", "acme/shared", *moved, "")]

    box.git("commit", "-q", "--amend", "-m", "Rewritten")
    box.git("reflog", "expire", "--expire=now", "--all")
    box.git("prune")
    running = box.start("run", "other.yml")
    box.marked("began")
    text = box.stoker("diff", 1, 3).text
    for words in ("neither run's repository has both", "Run 3 has not ended", "no job in common"):
        assert words in text
    box.mark("go")
    running.finish()
