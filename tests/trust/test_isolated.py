"""A fork's job in its container: what it can do there, and that the host's files stay out of its reach."""

import json
import zipfile

from support.box import until
from support.engines import FULL, HOST_ADDRESS, SMALL
from support.forks import finished, fork_server, logs, printed_lines, propose
from support.node import action, give_node, needs_node

PRIVATE = "only the host has this"
REPORT = '<testsuite name="s"><testcase classname="c" name="{}"/></testsuite>'


def artifacts(server, run_id):
    with server.store() as store:
        archives = {
            artifact.name: zipfile.ZipFile(store.artifacts.path(artifact))
            for artifact in store.artifacts.list_current(run_id)
        }
    return {name: {file: zipped.read(file).decode() for file in zipped.namelist()} for name, zipped in archives.items()}


def test_the_container_has_no_mount_socket_or_privilege(engine_box):
    box, engine = engine_box, engine_box.engine
    box.steps(
        """
        - run: |
            echo told $(grep -E '^(CapEff|NoNewPrivs)' /proc/self/status)
            echo told $(ls -d /var/run/docker.sock /run/podman $HOST_FOLDER 2> /dev/null) "[$KERNELS_WEBHOOK$SHARED]"
            echo waiting; until [ -e /tmp/seen ]; do sleep 0.1; done
        - run: echo "::error::stopping"; sleep 600
        - {if: always(), run: echo told tidied}
        """,
        job=f"env: {{HOST_FOLDER: '{box.home}'}}",
        head="on: pull_request",
    )
    box.commit()
    with fork_server(box, entry='keep = [".cache/models"]\nsudo = true', server='inherit = ["SHARED"]') as server:
        (run,) = propose(server)
        until(lambda: "waiting" in logs(server, run).get("a", "") or server.run(run)["conclusion"], "the first step")
        assert not server.run(run)["conclusion"], logs(server, run)["a"]
        (name,) = engine.containers()
        (found,) = json.loads(engine("inspect", name))
        assert found["Mounts"] == []
        settings = found["HostConfig"]
        assert not settings["Privileged"] and not settings["Devices"]
        assert "host" not in (settings["NetworkMode"], settings["PidMode"], settings["IpcMode"])
        engine("exec", name, "touch", "/tmp/seen")
        until(lambda: "stopping" in logs(server, run)["a"], "the second step")
        with server.store() as store:
            store.runs.request_cancel(run, "seen")
        assert server.wait(run)["conclusion"] == "cancelled"
        assert printed_lines({"log": logs(server, run)["a"]}) == [
            "CapEff: 00000000000000fb NoNewPrivs: 1",
            "[]",
            "tidied",
        ]
    assert (engine.containers(), engine.networks(), box.leftovers()) == ([], [], [])


def test_the_host_follows_no_link_and_runs_no_planted_git_hook(docker_box):
    box = docker_box
    private, target = box.top / "private", box.top / "target"
    target.mkdir()
    box.write("text", f"{PRIVATE}=1", private)
    box.write("junit.xml", REPORT.format(PRIVATE), private)
    box.write("action.yml", f"runs: {{using: composite, steps: [{{run: echo {PRIVATE}, shell: sh}}]}}", private)
    box.write("matcher.json", f'{{"problemMatcher": "{PRIVATE}"}}', private)
    box.write("kept", "committed")
    (box.repo / "committed-link").symlink_to(private / "text")
    box.jobs(
        f"""
        reads:
          steps:
            - uses: actions/checkout@v4
            - id: linked
              run: |
                mkdir out; echo own > out/own; ln -s {private} out/folder; ln -s {private}/text out/file
                ln -s {private} action; ln -s {private}/junit.xml junit.xml; ln -s {private}/matcher.json m.json
                for file in $GITHUB_OUTPUT $GITHUB_ENV $GITHUB_STEP_SUMMARY; do ln -sf {private}/text $file; done
            - run: |
                echo told ${{{{ toJSON(steps.linked.outputs) }}}} "[${{{{ hashFiles('*-link', 'out/file') }}}}]"
            - {{uses: actions/upload-artifact@v4, with: {{path: "out\\ncommitted-link\\n!nothing"}}}}
            - {{uses: actions/upload-artifact@v4, with: {{name: absolute, path: {private}}}}}
            - {{uses: actions/cache/save@v4, with: {{path: out, key: links}}}}
            - {{uses: ./action, id: action, continue-on-error: true}}
            - {{run: echo ::add-matcher::m.json, id: matcher, continue-on-error: true}}
            - run: echo told ${{{{ steps.action.outcome }}}} ${{{{ steps.matcher.outcome }}}}
        writes:
          needs: reads
          steps:
            - uses: actions/checkout@v4
            - run: |
                mkdir -p {target}; ln -s {target} into; ln -s {target} out
                printf '#!/bin/sh\\ntouch {target}/hook\\n' > .git/hooks/post-checkout
                chmod +x .git/hooks/post-checkout
                printf '[core]\\nfsmonitor = touch {target}/monitor\\n' | tee -a .git/config > ~/.gitconfig
            - {{uses: actions/download-artifact@v4, with: {{name: artifact, path: into}}}}
            - {{uses: actions/cache/restore@v4, with: {{path: out, key: links}}}}
            - {{uses: actions/checkout@v4, with: {{path: into/inner}}}}
            - {{uses: actions/checkout@v4, with: {{clean: false}}}}
            - run: echo told $(ls {target}) $(readlink out/file)
            - uses: actions/checkout@v4
            - run: echo told $(ls)
        """,
        head="on: pull_request",
    )
    box.commit()
    with fork_server(box) as server:
        (run,) = propose(server)
        jobs = finished(server, run)
        assert printed_lines(jobs["reads"]) == ["{} []", "failure failure"]
        assert artifacts(server, run) == {"artifact": {"out/own": "own\n"}}
        assert printed_lines(jobs["writes"]) == [
            f"file folder inner out own {private}/text",
            "committed-link kept proposal",
        ]
    assert list(target.iterdir()) == []
    assert [path for path in box.store.rglob("*") if path.is_file() and PRIVATE.encode() in path.read_bytes()] == []


def test_docker_actions_and_programs_of_the_host_are_refused(docker_box):
    box = docker_box
    box.write("built/Dockerfile", f"FROM {SMALL}")
    box.write("outer/action.yml", f"runs: {{using: composite, steps: [{{uses: 'docker://{SMALL}'}}]}}")
    box.remote("o/boxed", {"action.yml": f"runs: {{using: docker, image: 'docker://{SMALL}', pre-entrypoint: sh}}"})
    steps = {
        "image": {"uses": f"docker://{SMALL}"},
        "built": {"uses": "./built"},
        "outer": {"uses": "./outer"},
        "remote": {"uses": "o/boxed@main"},
        "python": {"uses": "actions/setup-python@v5", "with": {"python-version": str(box.top / "bin/python3")}},
    }
    box.command("python3", "mark started")
    lines = [json.dumps(step | {"id": name, "continue-on-error": True}) for name, step in steps.items()]
    outcomes = " ".join(f"${{{{ steps.{name}.outcome }}}}" for name in steps)
    lines = ["{uses: actions/checkout@v4}", *lines, f"run: echo told {outcomes}"]
    box.steps("".join(f"- {line}\n" for line in lines), head="on: pull_request")
    box.commit()
    with fork_server(box, config=f'[git]\nhost = "{box.top}/remotes"') as server:
        job = finished(server, *propose(server))["a"]
    assert printed_lines(job) == [" ".join(["failure"] * len(steps))]
    assert job["log"].count("a job of a fork's pull request cannot have a Docker action") >= 4
    assert box.marks == []


@needs_node()
def test_an_ordinary_workflow_works_in_a_forks_container(docker_box):
    box = docker_box
    give_node(box, 20)
    box.env["UV_OFFLINE"] = "1"
    image = box.engine.image(FULL, "as-user", "USER 1234")
    call = (
        "fetch(env.ACTIONS_CACHE_URL + '_apis/artifactcache/cache?keys=k&version=v', "
        "{headers: {authorization: 'Bearer ' + env.ACTIONS_RUNTIME_TOKEN}})"
        ".then((reply) => console.log('told', reply.status, JSON.stringify(env.INPUT_TEXT)))"
    )
    for name, text in action(head="inputs: {text: {}}", main=call).items():
        box.write(f"script/{name}", text)
    box.write(".python-version", "3.11")
    box.write("committed.xml", REPORT.format("old"))
    box.steps(
        f"""
        - uses: actions/checkout@v4
        - uses: actions/setup-python@v5
        - id: first
          run: |
            git status --short; echo told $(id -u) $(git log -1 --format=%s HEAD) $(cat proposal)
            printf 'LINES<<E\\none\\n"two"\\nE\\n' >> $GITHUB_ENV; echo value=7 >> $GITHUB_OUTPUT
            echo '{REPORT.format("new")}' > junit.xml
        - {{uses: ./script, with: {{text: "${{{{ env.LINES }}}}"}}}}
        - run: import os, sys; print("told", repr(os.environ["LINES"]), sys.prefix.split("/")[2], os.environ["OWN"])
          shell: python
        """,
        job="container: {image: wanted, env: {OWN: set}}\noutputs: {value: '${{ steps.first.outputs.value }}'}",
        head="on: pull_request",
    )
    box.commit()
    config = f'[actions]\nnode_mirror = ""\n[containers.images]\nwanted = "{image}"'
    with fork_server(box, config=config) as server:
        job = finished(server, *propose(server))["a"]
    first, *rest = printed_lines(job)
    assert first.startswith("1234 Merge") and first.endswith(" x")
    assert rest == ['204 "one\\n\\"two\\""', """'one\\n"two"' _python set"""]
    assert job["outputs"] == {"value": "7"}
    assert "Reports: junit.xml\n" in job["log"]


def test_a_fork_shares_no_cache_history_or_secret_with_a_branch_of_the_same_name(docker_box):
    box = docker_box
    box.steps(
        """
        - {id: found, uses: actions/cache/restore@v4, with: {path: /tmp/made, key: none, restore-keys: by-}}
        - run: |
            echo told "$(cat /tmp/made) [$SECRET]" ${{ contains(toJSON(secrets), 'DEPLOY') }}
            echo ${{ github.run_id }} > /tmp/made
        - {uses: actions/cache/save@v4, with: {path: /tmp/made, key: 'by-${{ github.run_id }}'}}
        """,
        job="env: {SECRET: '${{ secrets.DEPLOY }}${{ secrets.OF_PRODUCTION }}'}\nenvironment: production",
        head="on: {push: {}, pull_request: {types: [opened, synchronize, closed]}}",
    )
    with fork_server(box, repo="environments.production.approval = false") as server:
        server.put_secret("DEPLOY", "a stored value")
        server.put_secret("OF_PRODUCTION", "another one", "--environment", "production")

        def seen(run):
            return printed_lines(finished(server, run)["a"])[0]

        pushed = server.push()[0]
        assert seen(pushed) == " [***] true"
        (proposed,) = propose(server, branch="main")
        assert seen(proposed) == f"{pushed} [] false"
        assert "A fork's job gets no secrets" in logs(server, proposed)["a"]
        assert server.run(proposed)["branch"] == "stranger:main"

        # Once it is merged, its run is on the base's own ref.
        payload = server.pull_payload({"more": "x"}, fork="stranger/kernels", branch="main")
        box.git("merge", "-q", "--no-ff", "-m", "merged", "refs/pull/1/head")
        payload["pull_request"] |= {"merged": True, "merge_commit_sha": box.git("rev-parse", "HEAD")}
        (merged,) = server.send("pull_request", payload | {"action": "closed"})
        assert (seen(merged), server.run(merged)["ref"]) == (f"{pushed} [] false", "refs/heads/main")
        assert seen(*server.push()) == f"{pushed} [***] true"


def test_a_fork_needs_a_token_for_the_pages(docker_box):
    box = docker_box
    server = fork_server(box)
    server.file.write_text(server.file.read_text().replace('listen = "127.0.0.1', 'listen = "0.0.0.0'))
    box.steps(
        f"""
        - run: |
            for page in healthz api/v1/runs; do
              wget -SO /dev/null http://{HOST_ADDRESS}:{server.port}/$page > reply 2>&1 || true
              echo told $(grep -m1 -o 'HTTP/1.1 ...' reply)
            done
        """,
        head="on: pull_request",
    )
    box.commit()
    with server:
        assert printed_lines(finished(server, *propose(server))["a"]) == ["HTTP/1.1 200", "HTTP/1.1 401"]
        assert server.http.get("/api/v1/runs").status_code == 200
