"""A job's own `stoker` in the places that take long to set up. `test_contract.py` has it on the host of every pool."""

from support import kubernetes
from support.box import until
from support.engines import container
from support.forks import finished, fork_server, printed_lines, propose
from support.hosts import amd_host
from support.real_runner import RUNNER, needs_real_runner
from support.reports import junit
from support.runner_fleet import only_in_full
from support.scale_sets import closed_github, workflow
from support.scale_sets_checks import scale_set

# `parallel` records that z is the slowest, which gives it the first shard to itself.
MEASURE = "stoker parallel -- sh -c '[ {} != z ] || sleep 1' ::: x y z"
SPLIT = "$(stoker split --index 0 --total 2 x y z)"


@only_in_full
def test_in_a_container_on_an_ssh_host(docker_box, lab):
    docker_box.engine.inside("mkdir", "-p", "/run/sshd")
    lab.add("a", launcher=docker_box.engine.launcher)
    lab.configure('[containers]\npull = "never"')
    docker_box.steps(f"- run: |\n    {MEASURE}\n    mark {SPLIT}", job=container(docker_box))
    lab.run()
    assert docker_box.marks == ["z"]


@only_in_full
def test_in_a_pod_whose_image_has_no_python(kubernetes_pool):
    kubernetes_pool.configure()
    box = kubernetes_pool.box
    box.steps(f"- run: |\n    {MEASURE}\n    mark {SPLIT}", job=f"runs-on: gpu\ncontainer: {kubernetes.SMALL}")
    box.run()
    assert box.marks == ["z"]


@only_in_full
def test_with_a_path_of_its_own_in_a_read_only_container(engine_box):
    steps = f"""
        - run: |
            {MEASURE}
            export PATH=$PATH:/usr/bin; mark {SPLIT}
          env: {{PATH: /bin}}
    """
    engine_box.steps(steps, job=container(engine_box, options="--read-only --tmpfs /tmp"))
    engine_box.run()
    assert engine_box.marks == ["z"]


@only_in_full
def test_in_a_forks_container_after_a_step_has_killed_every_other_process(engine_box):
    steps = f"- run: |\n    {MEASURE}\n    kill -9 -1\n- run: echo told {SPLIT}"
    engine_box.steps(steps, head="on: pull_request")
    engine_box.commit()
    with fork_server(engine_box) as server:
        (run,) = propose(server)
        assert printed_lines(finished(server, run)["a"]) == ["z"]
    assert engine_box.leftovers() == []


@only_in_full
def test_a_leg_that_asks_while_the_service_is_down_gets_the_times_of_the_first(local_pool):
    box = local_pool.box
    box.write("new.xml", junit(["z"], seconds=9), box.top)
    box.steps(
        f"""
        - run: |
            if [ ${{{{ matrix.shard }}}} = 1 ]; then mark began; await go; fi
            mark $(stoker split --index ${{{{ matrix.shard }}}} --total 2 x y z)
            cp {box.top}/new.xml report.xml
        """,
        job="strategy: {max-parallel: 1, matrix: {shard: [0, 1]}}",
    )
    with local_pool.server() as server:
        (run,) = server.push()
        box.marked("began")
        server.kill()
        box.mark("go")
        until(lambda: list(box.store.glob("work/*/calls/*.answer")), "the call to be made")
        server.start()
        assert server.wait(run)["conclusion"] == "success"
    assert box.marks == ["x z", "began", "go", "y"]


@only_in_full
@needs_real_runner
def test_githubs_runner_has_the_command_and_is_told_that_it_has_no_times(box):
    amd_host(box.host, 2)
    with closed_github(box) as github, github.served(scale_set(github, runner=RUNNER)):
        job = github.queue("gpu", workflow(f"mark {SPLIT}"))
        github.wait(job)
    assert (box.marks, "pass --times" in job.log) == (["x z"], True)
