"""Finding installed software, comparing environments, and storing them."""

import json
import os
import sys

import pytest

from stoker.installed import file_readers
from stoker.installed.clones import find_clones
from stoker.installed.file_readers import LocalReader, Query, ShellReader
from stoker.installed.search import find_installed
from stoker.results.environment import Environment, Inventory, describe_changes, describe_unpaired, environment_changes
from stoker.results.model import JobObservation
from stoker.store.maintenance import backup
from stoker.store.maintenance.retention import remove_expired
from stoker.store.results.last_pass import since_last_pass
from stoker.store.store import Store

COMMIT = "1a2b3c4d" * 5


@pytest.fixture(params=["local", "shell"])
def reader(request):
    return LocalReader() if request.param == "local" else ShellReader(["sh"], os.environ)


def write(top, files):
    for name, text in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(text)


def found(reader, workspace, **variables):
    installed = find_installed(reader, variables, [str(workspace)], str(workspace))
    return {(one.kind, one.place): one.versions for one in installed}


def packages(versions, stopped=None, chosen=0, **steps):
    return Environment((Inventory("package", versions, "", chosen, steps),), stopped)


def test_the_tests_own_python_is_found(reader, tmp_path):
    installed = found(reader, tmp_path, PATH=os.path.dirname(sys.executable))
    assert installed["package", ""]["pytest"] == pytest.__version__
    assert sys.version.startswith(installed["python", ""]["Python"])


def test_layouts(reader, tmp_path):
    top, site = tmp_path / "it's $(odd)", "conda/lib/python3.12/site-packages"
    origin = {"url": "https://me:password@example.com/triton", "vcs_info": {"commit_id": COMMIT}}
    write(
        top,
        {
            "conda/bin/python3.12": "",
            f"{site}/triton-3.2.0.dist-info/direct_url.json": json.dumps(origin),
            f"{site}/numpy-1.26.0.dist-info/direct_url.json": "not JSON",
            f"{site}/old-0.9-py3.12.egg-info": "",
            "home/.local/lib/python3.12/site-packages/numpy-2.0.0.dist-info/METADATA": "",
            "work/deps/extra-1.dist-info/METADATA": "",
            "work/sub/.venv/pyvenv.cfg": "version_info = 3.13.1.final.0\r\n",
            "work/sub/.venv/lib/python3.13/site-packages/jax-0.5.dist-info/METADATA": "",
            "pyenv/shims/python": "",
            "pyenv/version": "3.10.4\n",
            "pyenv/versions/3.10.4/lib/python3.10/site-packages/six-1.16.dist-info/METADATA": "",
            "rocm/bin/hipcc": "",
            "rocm/.info/version": "6.4.1-83\n",
        },
    )
    (top / "conda/bin/python").symlink_to("python3.12")
    (top / "work/loop").symlink_to("loop")
    os.mkfifo(top / "work/deps/pyvenv.cfg")
    path = f"relative:{top}/rocm/bin:{top}/conda/bin"
    installed = found(reader, top / "work", PATH=path, HOME=f"{top}/home", PYTHONPATH="deps")
    assert installed["package", ""] == {"extra": "1", "numpy": "2.0.0", "old": "0.9", "triton": f"3.2.0 ({COMMIT})"}
    assert installed["python", "sub/.venv"] == {"Python": "3.13.1"}
    assert installed["package", "sub/.venv"] == {"jax": "0.5"}
    assert installed["toolkit", ""]["ROCm"] == "6.4.1-83"
    assert found(reader, top / "work", PATH=f"{top}/pyenv/shims:{path}")["package", ""] == {"six": "1.16"}


def test_a_clone_is_named_without_its_credentials_and_without_a_steps_own_commit(tmp_path):
    log = f"{'0' * 40} {COMMIT} A <a@b> 1 +0000\tclone: from x\n{COMMIT} {'f' * 40} A <a@b> 2 +0000\tcommit: patch\n"
    config = '[remote "origin"]\n\turl = https://me:password@example.com/acme/lib.git\n'
    write(tmp_path, {"lib/.git/logs/HEAD": log, "lib/.git/config": config, "made/.git/logs/HEAD": log})
    assert [clone[1:] for clone in find_clones(LocalReader(), str(tmp_path))] == [("acme/lib", COMMIT)]


@pytest.mark.parametrize("shell", [["sleep", "600"], ["yes"], ["false"]])
def test_a_shell_that_hangs_floods_or_fails_gives_no_answer(shell, monkeypatch):
    monkeypatch.setattr(file_readers, "_SHELL_TIMEOUT", 0.2)
    with pytest.raises(OSError, match="no whole answer"):
        ShellReader(shell, os.environ).read([Query("text", "/etc", "os-release")])


def test_the_likeliest_causes_come_first():
    def environment(digest, torch, other):
        versions = {"pip": other, "attrs": other, "nvidia-nccl-cu12": other, "torch": torch}
        image = Inventory("image", {"rocm/pytorch:latest": f"sha256:{digest * 8}"})
        return Environment((Inventory("package", versions), image))

    changes = environment_changes(environment("1a2b3c4d", "2.9.0", "1"), environment("5e6f7a8b", "2.10.0", "2"))
    assert [change.name for change in changes[1:]] == ["torch", "nvidia-nccl-cu12", "attrs", "pip"]
    assert describe_changes(changes) == (
        "the image rocm/pytorch:latest moved from sha256:1a2b3c4d to sha256:5e6f7a8b, torch went from 2.9.0 to 2.10.0, "
        "and 3 more packages changed"
    )


@pytest.mark.parametrize(
    ("failed", "changed"),
    [
        (None, []),
        (Environment(), []),
        (packages({"pip": "23", "apt": "1"}, stopped=1), []),  # before the job chose its Python
        (packages({"pip": "23"}, stopped=3, chosen=2), []),  # while it installed
        (packages({"pip": "25", "torch": "3"}, stopped=3, chosen=2, pip=3, torch=3), ["torch"]),
        (packages({"pip": "25"}, stopped=4, chosen=2, pip=3), ["torch"]),  # before it would have installed codecov
    ],
)
def test_what_a_job_did_not_get_to_is_unknown(failed, changed):
    passed = packages({"pip": "25", "torch": "2", "codecov": "1"}, chosen=2, pip=3, torch=3, codecov=5)
    assert [change.name for change in environment_changes(passed, failed)] == changed
    assert [change.name for change in environment_changes(failed, passed)] == changed


def test_a_virtual_environment_in_a_temporary_folder_is_found(reader, tmp_path):
    write(tmp_path, {"tmp.aB/v/pyvenv.cfg": "", "tmp.aB/v/lib/python3.13/site-packages/kern-2.dist-info/METADATA": ""})
    installed = find_installed(reader, {}, [], "", {"/tmp": str(tmp_path)})
    assert [(one.place, one.versions) for one in installed if one.kind == "package"] == [
        ("/tmp/tmp.aB/v", {"kern": "2"})
    ]


@pytest.mark.parametrize(
    ("before", "after", "package", "is_paired"),
    [
        (["/tmp/tmp.aBcDeFgHiJ/v"], ["/tmp/tmp.k1mNoPqRsT/v"], "kern", True),
        (["venv-9", "docs"], ["venv-10", "docs"], "kern", True),
        (["env-1a2b3c4"], ["env-f00d5e6"], "kern", True),
        (["venv-1", "venv-2"], ["venv-3"], "kern", False),
        (["/tmp/lint"], ["/tmp/test"], "ruff", False),
        (["lint"], ["test"], "kern", False),
        ([], [".venv"], "kern", False),  # the job that passed deleted it
    ],
)
def test_places_are_paired_or_said_not_to_be(tmp_path, before, after, package, is_paired):
    old = Environment(tuple(Inventory("package", {package: "1"}, place) for place in before))
    new = Environment(tuple(Inventory("package", {"kern": "2"}, place) for place in after))
    assert {change.place for change in environment_changes(old, new)} == (set(after) if is_paired else set())
    assert bool(describe_unpaired(old, new)) != is_paired
    with Store(tmp_path) as store:
        store.environments.save(observe(store, 1), old)
        store.environments.save(failed := observe(store, 2, conclusion="failure"), new)
        sentence = since_last_pass(store, failed).sentence
    assert ("kern went from 1 to 2" if is_paired else "the environment may have changed") in sentence


def observe(store, time, torch=None, **fields):
    fields = {"conclusion": "success", "branch": "main", "commit": COMMIT} | fields
    job = JobObservation(project="p", source=f"ci:{time}", run=str(time), time=time, **fields)
    store.observations.save(job)
    if torch:
        store.environments.save(job, packages({"torch": torch}))
    return job


def test_the_last_pass(tmp_path):
    with Store(tmp_path) as store:
        assert since_last_pass(store, observe(store, 1)) is None
        assert since_last_pass(store, observe(store, 2, "2.9")).sentence == ""
        for time, other in enumerate(({"bisection": 1}, {"hardware": "other"}, {"by_hand": True}, {"branch": "x"}), 3):
            observe(store, time, "2.10", **other)
        failed = observe(store, 10, "2.10", conclusion="failure", branch="topic", commit="f" * 40)
        observe(store, 11, "2.10")
        assert since_last_pass(store, failed).sentence == (
            "Since the last pass (run 2, at 1a2b3c4), torch went from 2.9 to 2.10."
        )
        assert since_last_pass(store, failed, default_branch="x").changes == []


def test_an_environment_is_stored_once_and_kept_as_long_as_results(tmp_path):
    with Store(tmp_path / "home") as store:
        jobs = [observe(store, time, torch) for time, torch in ((1, "1"), (2, "2"), (100, "2"))]
        remove_expired(store, now=50, days=0, cache_days=0, results_days=None)
        backup.write(store, tmp_path / "backup.zip")
    backup.restore(tmp_path / "backup.zip", tmp_path / "restored")
    with Store(tmp_path / "restored") as store:
        assert store.environments.of(jobs[0]) == packages({"torch": "1"})
        remove_expired(store, now=50, days=0, cache_days=0, results_days=0)
        assert [store.environments.of(job) for job in jobs] == [None, None, packages({"torch": "2"})]
        assert store.database.execute("SELECT count(*) FROM environments").fetchone() == (1,)
