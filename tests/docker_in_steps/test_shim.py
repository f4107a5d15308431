"""A step's own calls of a real engine, beside another job's containers and the user's."""

import re
import shutil
import sys

import pytest
from msgspec.structs import replace
from support.engines import SMALL

from stoker.containers.creation import SWITCHES
from stoker.gpu.model import Gpu

IDLE = "--stop-signal KILL $IMAGE sleep 300"


def running(box):
    return sorted(box.engine("ps", "--format", "{{.Names}}").split())


def test_every_switch_of_run_is_known(engine_box):
    """A switch that was mistaken for an option with a value would swallow the image."""
    rows = re.findall(r"^ +(?:(-\w), )?(--[\w-]+)( ?)( ?)", engine_box.engine("run", "--help"), re.M)
    switches = {name for short, long, _, gap in rows if gap for name in (short, long) if name} - {"--help"}
    assert len(switches) > 15
    assert switches <= SWITCHES
    assert not {long for _, long, space, gap in rows if space and not gap} & SWITCHES


def test_a_container_holds_only_the_jobs_gpus(engine_box, shell):
    job = shell([2])
    job.env["ROCR_VISIBLE_DEVICES"] = "2"
    assert job(f"""
        $E run -d --name c --device /dev/kfd --device /dev/dri {IDLE} >/dev/null
        $E exec -e ROCR_VISIBLE_DEVICES c sh -c 'ls /dev/kfd /dev/dri/*; echo $ROCR_VISIBLE_DEVICES'
        python3 -c "import subprocess; subprocess.run('$E run --rm -v /dev/dri:/dev/dri $IMAGE ls /dev/dri'.split())"
    """) == ["/dev/dri/renderD130", "/dev/kfd", "0", "renderD130"]


def test_two_jobs_can_use_the_same_container_name(engine_box, shell):
    jobs = shell(), shell()
    for job in jobs:
        job(f"$E run -d --name web -e WHO={job.token} --stop-signal KILL $IMAGE sh -c 'echo up; sleep 300'")
    assert jobs[0]("""
        $E exec -w / web sh -c 'echo $WHO'
        echo sent > file; $E cp file web:/file; $E container cp web:/file back; cat back
        until [ "$($E logs --tail 1 web)" = up ]; do sleep 0.1; done
        $E ps --format '{{.Names}}' -f 'name=^/?web$'
        $E inspect -f '{{.Name}} {{.State.Running}}' web | tr -d /
        $E rename web site; $E stop -t 1 site; $E container rm site
        $E exec web true 2>/dev/null || echo gone
    """) == [jobs[0].token, "sent", "web", "web true", "site", "site", "gone"]
    assert jobs[1]("$E exec web sh -c 'echo $WHO'") == [jobs[1].token]
    assert engine_box.engine.containers() == [jobs[1].scope.name("web")]


def test_names_and_networks_resolve_between_containers(engine_box, shell):
    jobs = shell(), shell()
    for job in jobs:
        serve = f"sh -c 'echo {job.token} > who; httpd -f'"
        job(f"$E network create net; $E run -d --network net --name server --stop-signal KILL $IMAGE {serve}")
    fetch = "$IMAGE sh -c 'for _ in $(seq 300); do wget -qO- {}/who && break; sleep 0.1; done'"
    assert jobs[0](f"""
        $E run --rm --net=net {fetch.format("server")}
        $E run --rm --network container:server {fetch.format("127.0.0.1")}
        $E network ls --format '{{{{.Name}}}}'
        $E rm -f server >/dev/null; $E network rm net
    """) == [jobs[0].token, jobs[0].token, "net", "net"]
    assert engine_box.engine.networks() == [jobs[1].scope.name("net")]


def test_bulk_removal_affects_only_the_jobs_own_objects(engine_box, shell):
    engine, job, other = engine_box.engine, shell(), shell()
    users = engine("run", "-d", "--name", "users", "--stop-signal", "KILL", SMALL, "sleep", "300")
    engine("create", "--name", "stopped", SMALL)
    engine("network", "create", "users")
    engine("volume", "create", "data")
    engine.image(SMALL, "unused", dockerfile="ENV A=b")
    (others,) = other(f"$E run -d --name same {IDLE}")
    job(f"$E run -d --name same {IDLE}; $E create $IMAGE; $E network create net")
    everything = "podman pause -a; podman unpause -a; podman kill --all; podman rm -af; podman rm -l"
    done = job.run(f"""
        for verb in kill stop 'rm -f' pause restart; do
            $E $verb users {users[:12]} {others} {other.scope.name("same")} || true
        done
        $E exec {others} true && exit 1
        $E exec users echo usable
        {everything if engine.name == "podman" else "docker kill $(docker ps -q); docker container prune -f"}
        $E ps -aq | xargs -r $E rm -f
        $E network rm users || true
        $E volume rm data; $E volume prune -f; $E network prune -f; $E image prune -af; $E system prune -af --volumes
    """)
    assert "usable" in done.stdout
    assert "warning: The container users is not this job's" in done.stderr
    assert running(engine_box) == [other.scope.name("same"), "users"]
    assert sorted(engine.containers()) == [other.scope.name("same"), "stopped", "users"]
    assert engine.networks() == ["users"]
    engine("volume", "rm", "data")
    engine("rmi", "unused")


def test_streams_status_and_variables_pass_through(engine_box, shell):
    job = shell()
    done = job.run(
        """echo in | $E run --rm -i -e HOME $IMAGE sh -c 'cat; echo $HOME "$@" >&2; exit 7' sh --gpus all""",
        check=False,
    )
    assert (done.returncode, done.stdout, done.stderr) == (7, "in\n", f"{job.env['HOME']} --gpus all\n")
    done = job.run("$E rm missing", check=False)
    assert (done.returncode, "missing" in done.stderr, "stoker" in done.stderr) == (1, True, False)


@pytest.mark.parametrize("call", ["run --name", "run", "exec", "rm", "frobnicate", "--bad", "network create", "cp a"])
def test_a_wrong_call_gets_an_error_and_no_traceback(docker_box, shell, call):
    done = shell().run(f"docker {call}", check=False)
    assert done.returncode and done.stderr
    assert "Traceback" not in done.stderr


def test_with_no_claim_calls_pass_through(docker_box, shell):
    job = shell()
    (job.top / "claim/claim.json").unlink()
    job("docker create --name plain $IMAGE")
    assert docker_box.engine.containers() == ["plain"]


def test_sudo_docker_is_restricted_too(docker_box, shell):
    docker_box.command("sudo", 'exec env -i PATH=/usr/local/bin:/usr/bin:/bin "$@"')
    job = shell([1], sudo=True)
    assert job("sudo docker run --name c --device /dev/dri $IMAGE ls /dev/dri; sudo echo plain") == [
        "renderD129",
        "plain",
    ]
    assert docker_box.engine.containers() == [job.scope.name("c")]


def test_a_wrapper_that_searches_path_does_not_loop(docker_box, shell):
    docker_box.command("docker", f'PATH=$(echo $PATH | sed "s|{docker_box.top}/bin:||"); exec docker "$@"')
    assert shell()("docker run --rm $IMAGE echo once") == ["once"]


def test_no_shim_is_installed_for_a_missing_engine(box):
    for name in ("bash", "git", "sh"):
        (box.top / "bin" / name).symlink_to(shutil.which(name))
    box.env["PATH"] = str(box.top / "bin")
    box.steps("- run: command -v docker podman docker-compose || mark none")
    box.run()
    assert box.marks == ["none"]


def test_a_login_shell_that_resets_path_keeps_the_shim(box):
    box.command("docker", "true")
    box.steps("""
        - run: echo PATH=/usr/bin:/bin > ~/.bash_profile; command -v docker > shim
        - {shell: 'bash -el {0}', run: '[ $(command -v docker) = $(cat shim) ]'}
    """)
    box.run()


def test_podmans_pods_and_forced_removals(podman_box, shell):
    engine, jobs = podman_box.engine, (shell(), shell())
    engine("pod", "create", "--infra=false", "users")
    engine.image(SMALL, "shared", dockerfile="ENV OF=pods")  # with a second name, it would only be untagged
    for job in jobs:
        job("podman pod create --infra=false group; podman create --pod group --name member shared")
    jobs[0]("podman pod rm -af; podman system prune -af; ! podman rmi -f shared")
    assert engine.containers() == [jobs[1].scope.name("member")]
    clear = "from stoker.supervisor.gpu_allocation import clean_up_dead_holder\n"
    clear += f"assert clean_up_dead_holder({jobs[1].token!r})"
    engine.inside(sys.executable, "-c", clear, env=podman_box.env)
    assert (engine.containers(), engine("pod", "ps", "--format", "{{.Name}}")) == ([], "users")
    engine("pod", "rm", "users")
    engine("rmi", "shared")


def test_a_committed_image_names_neither_the_job_nor_its_gpus(engine_box, shell):
    job = shell()
    replace(job.scope, gpus=[Gpu("GPU-4", "nvidia", "sm90", "H100", "GPU-4", "GPU-4")]).save()
    engine_box.engine.image(SMALL, "cuda", dockerfile="ENV NVIDIA_VISIBLE_DEVICES=all")
    assert job("$E run --name made cuda sh -c 'echo $NVIDIA_VISIBLE_DEVICES'; $E commit made kept")[0] == "GPU-4"
    settings = engine_box.engine("image", "inspect", "-f", "{{.Config.Env}} {{.Config.Labels}}", "kept")
    assert "NVIDIA_VISIBLE_DEVICES=all" in settings
    assert "GPU-4" not in settings and job.token not in settings
