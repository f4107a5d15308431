"""Which job made an artifact, and which runner names are machines."""

import msgspec
import pytest
from support.github_history import History

from stoker.github.importing import actions, jobs, runners
from stoker.store.results.imports import ImportedJobRunner

A, B = "test (gfx1151, 3.12)", "test (gfx1201, 3.12)"


@pytest.fixture
def run():
    return History("http://127.0.0.1", "acme/kernels").run()


def uploading_runner(run, name, at):
    artifact = msgspec.convert(run.artifact(name, b"", at), actions.GitHubArtifact)
    found = jobs.find_uploader(artifact, jobs.executed_jobs(msgspec.convert(run.jobs, list[actions.GitHubJob])))
    return found and found.runner_name


@pytest.mark.parametrize(
    ("name", "at", "ends", "step", "expected"),
    [
        ("results", 595, (300, 600), "Finish", "gpu-b"),  # it alone was running
        ("results", 295, (300, 600), "Upload results", "gpu-a"),  # it alone was uploading
        ("results-gfx1201", 295, (300, 300), "Upload results", "gpu-b"),
        ("results-gpu-a", 295, (300, 300), "Upload results", "gpu-a"),
        ("results-gfx1151-3.12", 295, (300, 300), "Run ./.github/actions/test", "gpu-a"),
        ("results", 295, (300, 300), "Upload results", None),
        ("results-3.12", 295, (300, 300), "Upload results", None),
        ("test-results", 295, (300, 600), "Run ./.github/actions/test", None),
        ("results-gfx1201-3.12", 295, (300, 600), "Upload results", None),  # its name and its time disagree
        ("results", 700, (300, 600), "Upload results", None),
    ],
)
def test_an_artifact_is_tied_to_a_job_only_beyond_doubt(run, name, at, ends, step, expected):
    run.job(A, "gpu-a", labels=["gpu"], end=ends[0], last_step=step)
    run.job(B, "gpu-b", labels=["gpu"], end=ends[1], last_step=step)
    assert uploading_runner(run, name, at) == expected


def test_a_job_id_in_the_artifacts_name_identifies_the_uploader(run):
    run.job("shard", "gpu-a")
    second = run.job("shard", "gpu-b")
    assert uploading_runner(run, f"reports_{second['id']}", 295) == "gpu-b"


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["self-hosted", "Linux", "gfx1201"], "gfx1201,linux"),
        (["gfx1201", "GPU-1"], "gfx1201"),
        (["self-hosted"], "self-hosted"),
        (["runs-on={run}/runner=l4"], "runs-on=*/runner=l4"),
    ],
)
def test_labels_give_the_hardware(run, labels, expected):
    job = run.job(runner="gpu-1", labels=[label.format(run=run.id) for label in labels])
    assert (
        runners.hardware_labels(msgspec.convert(run.body, actions.GitHubRun), msgspec.convert(job, actions.GitHubJob))
        == expected
    )


def assigned_machines(places, pattern=""):
    placements = [ImportedJobRunner(n, "ci.yml", *place, False) for n, place in enumerate(places)]
    names, unknown = runners.assign_machines(placements, pattern)
    return set(names.values()), [(group.hardware, group.jobs) for group in unknown]


def test_a_few_names_seen_once_are_machines():
    assert assigned_machines([("test", "h100", f"gpu-{n}") for n in range(4)]) == (
        {"gpu-0", "gpu-1", "gpu-2", "gpu-3"},
        [],
    )


def test_permanent_runners_are_kept_beside_an_autoscaler():
    places = [(f"leg {n}", "h100", f"h100-x7k2p-runner-{n}") for n in range(6)] + [("test", "h100", "lab")] * 2
    assert assigned_machines(places) == ({"", "lab"}, [("h100", 6)])


def test_an_autoscaler_that_makes_up_labels():
    assert assigned_machines([("test", f"label-{n}", f"i-0{n}") for n in range(6)]) == ({""}, [("", 6)])


@pytest.mark.parametrize("pattern", [r"^(node\d)-", r"node\d", r"rack-(\w+)|(node\d)"])
def test_a_pattern_finds_the_host(pattern):
    places = [("test", "h100", f"node{n % 2}-{n}") for n in range(8)] + [("test", "h100", "lab")]
    assert assigned_machines(places, pattern) == ({"node0", "node1", "lab"}, [])
