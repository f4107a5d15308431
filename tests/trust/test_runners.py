"""Which runner takes a served job, and what a fork's job is refused before anything of it runs."""

import json

from support.forks import finished, fork_server, propose
from support.server import Server

RUNNERS = """
[runners.plain]
gpus = 0
[runners.host]
gpus = 0
forks = true
[runners.astray]
gpus = 0
forks = "seeled"
[runners.onward]
gpus = 0
forks = "plain"
[runners.sealed]
gpus = 0
forks = true
image = "unused"
"""


def job(name, **keys):
    return f"{name}: {json.dumps({'runs-on': 'ubuntu-latest', 'steps': [{'run': f'mark {name}'}]} | keys)}"


def write_jobs(box, jobs, event):
    box.workflow(f"on: {event}\njobs:\n" + "".join(f"  {job(name, **keys)}\n" for name, keys in jobs.items()))


def test_only_a_marked_runner_with_an_image_takes_a_fork(box):
    reasons = {
        "plain": "takes no job of a fork's pull request",
        "onward": "set 'forks = true' and an 'image' under [runners.\"plain\"]",
        "host": "cannot run directly on a machine that trusted jobs use",
        "astray": "names the unknown entry 'seeled'",
        "ubuntu-latest": "takes no job of a fork's pull request",
        "linux-mi300x-1": "takes no job of a fork's pull request",
    }
    write_jobs(box, {label: {"runs-on": label} for label in reasons}, "pull_request")
    box.commit()
    with Server(box, runners=RUNNERS) as server:
        refused = finished(server, *propose(server), *reasons)
        assert box.marks == []
        for label, words in reasons.items():
            assert words in refused[label]["reason"]
            assert refused[label]["machine_fault"]

        (own,) = server.pull_request({"own": "x"}, number=2, branch="own")
        jobs = finished(server, own, "ubuntu-latest", "linux-mi300x-1")
        assert sorted(box.marks) == ["astray", "host", "onward", "plain"]
        assert "is a GitHub-hosted runner, and no runner is configured" in jobs["ubuntu-latest"]["reason"]


def test_a_trusted_job_cannot_check_out_a_forks_commit(box):
    head = "github.event.pull_request.head"
    wanted = {
        "commit": {"ref": f"${{{{ {head}.sha }}}}"},
        "ref": {"ref": "refs/pull/1/head"},
        "fork": {"repository": f"${{{{ {head}.repo.full_name }}}}", "ref": f"${{{{ {head}.ref }}}}"},
        "own": {},
    }
    jobs = {name: {"steps": [{"uses": "actions/checkout@v4", "with": given}]} for name, given in wanted.items()}
    write_jobs(box, jobs, "pull_request_target")
    box.commit()
    with Server(box) as server:
        ended = finished(server, *propose(server), "commit", "ref", "fork")
    assert all("fork" in ended[name]["reason"] for name in ("commit", "ref", "fork"))


def test_a_pool_for_forks_takes_no_trusted_job(box):
    box.steps("- run: mark ran")
    box.commit()
    runners = '[runners."ubuntu-*"]\npool = "open"\n[pools.open]\nkind = "slurm"\nforks = true'
    with Server(box, runners=runners) as server:
        assert "is set aside for forks" in finished(server, *server.push(), "a")["a"]["reason"]


def test_a_fork_chooses_nothing_about_its_container(box):
    parts = "options, volumes, ports or credentials"
    hidden = json.dumps({"image": "allowed", "options": "--privileged"})
    wanted = {
        "options": ({"container": {"image": "allowed", "options": "--cpus 1"}}, parts),
        "volumes": ({"container": {"image": "allowed", "volumes": [f"{box.top}:/top"]}}, parts),
        "ports": ({"container": {"image": "allowed", "ports": [8080]}}, parts),
        "login": ({"container": {"image": "allowed", "credentials": {"username": "u", "password": "p"}}}, parts),
        "expression": ({"container": f"${{{{ fromJSON('{hidden}') }}}}"}, parts),
        "services": ({"services": {"db": {"image": "allowed"}}}, "services"),
        "image": ({"container": "its/own"}, "the image its/own"),
    }
    write_jobs(box, {name: keys for name, (keys, _) in wanted.items()}, "pull_request")
    box.commit()
    box.command("docker", 'mark docker "$@"; exit 1')
    with fork_server(box, config='[containers.images]\nallowed = "allowed"') as server:
        jobs = finished(server, *propose(server), *wanted)
    for name, (_, words) in wanted.items():
        assert f"a job of a fork's pull request cannot have {words}" in jobs[name]["reason"]
        assert not jobs[name]["machine_fault"]
    assert [line for line in box.marks if not line.startswith("docker")] == []
    assert not any({"create", "run", "pull"} & set(line.split()) for line in box.marks)
