"""The caches of pip, uv, Hugging Face, ccache and Triton, which stay from one job to the next."""

import json

import pytest
from support.engines import SMALL, container, marking
from support.forks import finished, propose
from support.server import Server
from support.users import as_user

from stoker.worker.warm_caches.tools import TOOLS, unclaimed_tools

# Each cache, found as its tool finds it. The job's own text must not name the default places.
VISIT = """
cache=${XDG_CACHE_HOME:-$HOME/.cache}
for tool in pip=${PIP_CACHE_DIR:-$cache/pip} uv=${UV_CACHE_DIR:-$cache/uv} ccache=${CCACHE_DIR:-$cache/ccache} \
    hf=${HF_HUB_CACHE:-${HF_HOME:-$cache/huggingface}/hub} triton=${TRITON_CACHE_DIR:-$HOME/.triton/cache}; do
    [ -e ${tool#*=}/entry/file ] && warm="$warm ${tool%=*}"
    mkdir -p ${tool#*=}/entry && echo x >> ${tool#*=}/entry/file || exit
done
mark "$1:$warm"
"""
ALL = "pip uv ccache hf triton"


def test_caches_stay_warm_unless_the_job_has_its_own_until_gc(box):
    box.command("visit", VISIT)
    box.write("stoker.toml", '[runners.kept]\ngpus = 0\nkeep = ["~/.cache/huggingface"]\nenv = {UV_CACHE_DIR = "uv"}')
    box.jobs("""
        first:
          steps: [{run: visit first; rm -rf ~/.cache}]
        second:
          needs: first
          steps: [{run: visit second}]
        moved:
          needs: first
          env: {XDG_CACHE_HOME: cache}
          steps: [{run: visit moved}]
        exported:
          needs: first
          steps: [{run: export HF_HOME=hf; visit exported}]
        kept:
          needs: first
          runs-on: kept
          steps: [{run: visit kept}]
        release:
          needs: first
          cache-mode: none
          steps: [{run: visit release}]
    """)
    box.run()
    assert sorted(box.marks) == [
        "exported: pip uv ccache triton",
        "first:",
        "kept: pip ccache triton",
        "moved: triton",
        "release:",
        f"second: {ALL}",
    ]
    assert box.stoker("gc", "--json").json["removed"]["warm_caches"] == 1
    assert not list(box.store.glob("warm-caches/**/file"))
    assert (box.home / ".cache/huggingface/hub/entry/file").exists()


def test_a_job_that_caches_a_tool_s_folder_itself_leaves_the_warm_one_alone(box):
    box.command("visit", VISIT)
    box.steps("""
        - {id: pip, run: echo dir=$PIP_CACHE_DIR >> $GITHUB_OUTPUT}
        - {uses: actions/cache@v4, with: {path: '${{ steps.pip.outputs.dir }}', key: pip}}
        - {uses: actions/cache@v4, with: {path: ~/.triton, key: triton}}
        - run: visit run
    """)
    box.run()
    box.run()
    assert box.marks == ["run:", f"run: {ALL}"]
    warm = {path.parents[1].name for path in box.store.glob("warm-caches/**/file")}
    assert warm == {"uv", "ccache", "huggingface"}


def test_the_oldest_entries_are_evicted_but_not_under_a_running_job(box):
    box.write("stoker.toml", "[warm_caches]\nsize_gb = 0.001")
    box.steps('- run: eval "$SCRIPT"')
    fill = "mkdir -p $HF_HUB_CACHE/{0}; head -c 600000 /dev/urandom > $HF_HUB_CACHE/{0}/file"
    reader = box.start("run", "--env", f"SCRIPT={fill.format('old')}; mark filled; await go; ls $HF_HUB_CACHE/old")
    box.marked("filled")
    assert box.stoker("gc", "--json").json["removed"]["warm_caches"] == 0
    box.run("--env", f"SCRIPT={fill.format('new')}; sleep 1")
    assert "runs without the warm caches" in box.run("--env", 'SCRIPT=[ -z "$HF_HUB_CACHE" ]').text
    box.mark("go")
    reader.finish()
    box.run("--env", "SCRIPT=mark $(ls -A $HF_HUB_CACHE)")
    assert box.marks[-1] == "new"


def test_served_runs_share_nothing_with_runs_by_hand_or_those_that_a_fork_caused(box):
    box.command("visit", VISIT)
    box.git("remote", "add", "origin", "https://example.com/acme/kernels.git")
    box.steps("- run: visit $GITHUB_EVENT_NAME", head="on: [push, pull_request_target]")
    box.commit()
    with Server(box) as server:
        box.run("--event", "push")
        finished(server, *server.push())
        finished(server, *propose(server))
        box.write("change", "x")
        finished(server, *server.push())
    assert box.marks == ["push:", "push:", "pull_request_target:", f"push: {ALL}"]


def visiting_image(box):
    return box.engine.image(SMALL, "visiting", files={"/usr/bin/visit": f"#!/bin/sh\n{VISIT}"})


def test_containers_and_docker_actions_see_the_host_s_caches(engine_box):
    box = engine_box
    box.command("visit", VISIT)
    box.engine.image(SMALL, "acting", "ENV HF_HOME=/hf", {"/visit": "#!/bin/sh\nmark() { echo $1; }\n" + VISIT})
    box.jobs(f"""
        host:
          steps:
            - run: visit host; mark $TRITON_CACHE_DIR
            - {{uses: 'docker://acting', with: {{args: /visit action}}}}
        inside:
          needs: host
          {container(box, visiting_image(box))}
          steps: [{{run: visit inside; mark $TRITON_CACHE_DIR}}]
    """)
    assert "action: pip uv ccache triton" in box.stoker("run").text + box.stoker("logs", 1).text
    assert box.marks == ["host:", box.marks[1], f"inside: {ALL}", box.marks[1]]


def test_each_user_of_a_container_has_caches_that_gc_can_remove(docker_box):
    box = docker_box
    box.command("visit", VISIT)
    definition = {"image": visiting_image(box), "volumes": marking(box), "options": "--user ${{ matrix.user }}"}
    box.jobs(f"""
        inside:
          strategy: {{matrix: {{include: [{{user: 0}}, {{user: 1234}}, {{user: 1234, again: true}}]}}, max-parallel: 1}}
          container: {json.dumps(definition)}
          steps: [{{run: 'visit $(id -u); [ -O $PIP_CACHE_DIR ]'}}]
        host:
          needs: inside
          steps: [{{run: visit host}}]
    """)
    as_user(box)
    box.run()
    assert box.marks == ["0:", "1234:", f"1234: {ALL}", "host:"]
    box.stoker("gc")
    assert not list(box.store.glob("warm-caches/*/*/*"))


@pytest.mark.parametrize(
    ("text", "claimed"),
    [
        ("echo HF_HOME=$HF_HOME ${PIP_CACHE_DIR:-~/.cache/pip}; cat ~/.cache/huggingface/token; rm -r ~/.cache", ""),
        ("export HF_HOME=${HF_HOME:-/data}", "huggingface"),
        ("TRITON_HOME", "triton"),
        ("docker run -v ~/.cache/huggingface:/root/.cache/huggingface image", "huggingface"),
        ("build\n~/.cache\n", "pip uv huggingface ccache"),
    ],
)
def test_which_steps_claim_a_cache(text, claimed):
    unclaimed = unclaimed_tools((), json.dumps([text]))
    assert [tool.name for tool in TOOLS if tool not in unclaimed] == claimed.split()
