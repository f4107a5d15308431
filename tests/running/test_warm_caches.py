"""The caches of pip, uv, Hugging Face, ccache and Triton, which stay from one job to the next."""

import json
import os
import subprocess
import sys

import pytest
from reference.standins import wheel
from support.engines import SMALL, container, marking
from support.forks import finished, propose
from support.server import Server
from support.users import USER, as_user
from uv import find_uv_bin

from stoker.config.warm_cache_paths import TOP
from stoker.config.warm_caches import WarmCachesConfig
from stoker.worker.warm_caches import eviction, folders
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
LONG_JOB = 1e6  # seconds, after which a scope is always measured


@pytest.fixture
def box(box):
    """A box that inherits no cache, such as those of a job that runs these tests."""
    for tool in TOOLS:
        for name in (tool.variable, *tool.weaker_variables):
            box.env.pop(name, None)
    return box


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


def test_jobs_never_share_the_environment_of_a_script_with_inline_dependencies(box):
    """uv adds to an environment that it finds, so a package of the first job would hide the second one's mistake."""
    wheel(box.top / "wheels", "helper")
    box.env |= {"UV_OFFLINE": "1", "UV_NO_INDEX": "1", "UV_FIND_LINKS": str(box.top / "wheels")}
    box.command("check", f"{find_uv_bin()} run --python {sys.executable} check.py && mark passed || mark failed")
    box.steps("- uses: actions/checkout@v4\n- run: check")
    body = "import importlib.metadata as installed; exit(not list(installed.distributions(name='helper')))"
    for listed in ('["helper"]', "[]"):
        box.write("check.py", f"# /// script\n# dependencies = {listed}\n# ///\n{body}")
        text = box.run().text
    assert box.marks == ["passed", "failed"]
    assert "uv gets no warm cache, since jobs would share the environment of check.py" in text


def make_scope(store, name, files):
    """Create a scope with files of 400 kB, given by their paths and the times of their last use."""
    scope = store / TOP / name
    for path, used_at in files.items():
        (scope / path).parent.mkdir(parents=True, exist_ok=True)
        (scope / path).write_bytes(os.urandom(400_000))
        os.utime(scope / path, (used_at, used_at))
    return scope


def kept_in(scope):
    eviction.delete_evicted(scope)
    return sorted(path.parent.name for path in scope.glob("**/file"))


def test_measuring_a_model_does_not_count_as_using_it(tmp_path):
    scope = make_scope(tmp_path, "a", {"own/huggingface/old/file": 1, "own/huggingface/new/file": 2})
    (link := scope / "own/huggingface/old/snapshot").symlink_to("file")
    os.utime(link, (1, 1), follow_symlinks=False)
    for size_gb in (1, 0.0007):
        eviction.trim(scope, WarmCachesConfig(size_gb=size_gb), LONG_JOB)
    assert kept_in(scope) == ["new"]


def test_a_scope_leaves_half_of_a_small_disk_to_the_jobs(tmp_path, monkeypatch):
    scope = make_scope(tmp_path, "a", {"own/triton/.old/file": 1, "own/triton/new/file": 2})
    for free, kept in ((1_000_000, [".old", "new"]), (500_000, ["new"])):
        monkeypatch.setattr(eviction, "free_bytes", lambda folder, free=free: free)
        eviction.trim(scope, WarmCachesConfig(), LONG_JOB)
        assert kept_in(scope) == kept


def test_each_scope_expires_by_its_own_setting(tmp_path):
    for days in (1, 100):
        scope = make_scope(tmp_path, str(days), {f"own/pip/{days}/file": 1})
        eviction.trim(scope, WarmCachesConfig(days=days), 0)
        ten_days_ago = (scope / folders.LOCK).stat().st_mtime - 10 * 86_400
        os.utime(scope / folders.LOCK, (ten_days_ago, ten_days_ago))
    eviction.clear(tmp_path, unused_days=1)
    assert kept_in(tmp_path) == ["100"]


def test_caches_that_are_linked_to_a_shared_folder_stay_private_and_gc_spares_the_rest(box):
    data = box.write("scratch/project/data/set/file", "precious", box.top)
    (box.top / "scratch").chmod(0o755)
    box.store.mkdir()
    (box.store / TOP).symlink_to(box.top / "scratch")
    box.steps("- run: mkdir $PIP_CACHE_DIR; touch $PIP_CACHE_DIR/file")
    box.run()
    assert [scope.stat().st_mode & 0o077 for scope in box.top.glob("scratch/hand-*")] == [0]
    box.stoker("gc")
    assert list(box.top.glob("scratch/**/file")) == [data]


def test_what_other_users_have_made_unusable_or_unmeasurable_is_evicted(box):
    as_user(box)
    files = "own/pip own/uv own/triton/good own/triton/sudo own/huggingface/.locks user-0/pip user-0/uv user-0/triton/x"
    scope = make_scope(box.store, "a", {f"{name}/file": 1 for name in files.split()})
    (scope / "user-0/triton/x/file").write_bytes(os.urandom(11_000_000))  # in a folder that only root may change
    for path in (box.store, *box.store.rglob("*")):
        path.chmod({scope / "user-0": 0o777, scope / "user-0/uv": 0o700}.get(path, 0o755))
    for name in ("..", ".", "pip", "pip/file", "uv", "triton", "triton/good", "triton/good/file"):
        os.chown(scope / "own" / name, USER, USER)
    trim = f"trim(Path({str(scope)!r}), WarmCachesConfig(size_gb=0.01), {LONG_JOB})"
    subprocess.run([*box.launcher, sys.executable, "-c", f"from {eviction.__name__} import *; {trim}"], check=True)
    kept = [str(path.parent.relative_to(scope)) for path in scope.glob("**/file") if ".evicted" not in str(path)]
    assert sorted(kept) == ["own/pip", "own/triton/good", "user-0/pip"]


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
        ('docker run --volume="$HOME/.cache":/root/.cache image', "pip uv huggingface ccache"),
        ("docker run -v ${HOME}:${HOME} -e HOME image", "pip uv huggingface ccache"),
        ("PATH=$HOME:/bin docker run -v $HOME/data:/data image", ""),
        ("cat > a.py <<EOF\n# /// script\nEOF", "uv"),
        ("uv run a.py", ""),
    ],
)
def test_which_steps_claim_a_cache(text, claimed):
    unclaimed = unclaimed_tools((), json.dumps([text]))
    assert [tool.name for tool in TOOLS if tool not in unclaimed] == claimed.split()
