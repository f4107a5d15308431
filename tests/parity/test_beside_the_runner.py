"""Runs the jobs in `jobs/` on GitHub's real runner and on Stoker, and compares what each behaviour shows."""

import signal
from pathlib import Path

import pytest
import yaml
from support.box import until
from support.engines import SMALL
from support.parity import ParityJob
from support.real_runner import needs_real_runner, skip_pulls
from support.shared import ROOT

pytestmark = needs_real_runner

JOBS = {path.stem: yaml.load(path.read_text(), yaml.CSafeLoader) for path in Path(__file__).parent.glob("jobs/*.yml")}


def assert_alike(description, real, ours):
    """Check that the two differ in exactly the behaviours that the job declares."""
    assert set(real) == {*description["behaviours"], "the job"}
    found = {name for name in real if real[name] != ours[name]}
    surprises = [name for name in real if name in found ^ set(description.get("differences", ()))]
    assert not surprises, "\n".join(f"\n{name}\n  GitHub: {real[name]}\n  Stoker: {ours[name]}" for name in surprises)


def compare(box, name):
    job = ParityJob(box, JOBS[name])
    real = job.seen_on_the_real_runner(job.start_on_the_real_runner())
    assert_alike(JOBS[name], real, job.seen_on_stoker(job.start_on_stoker()))
    return real


@pytest.mark.parametrize(
    "name", sorted(JOBS.keys() - {"action_files", "containers", "unhealthy_service", "cancelling"})
)
def test_on_the_host(box, name):
    compare(box, name)


def test_action_files_and_what_check_says_of_them(box):
    real = compare(box, "action_files")
    steps = [entry for entries in real.values() for entry in entries if isinstance(entry, dict) and "uses" in entry]
    refused = {step["uses"] for step in steps if step["outcome"] == "failure"}
    findings = box.stoker("check", "--json", status=2).json["findings"]
    assert {f"./{Path(found['file']).parent}" for found in findings if found["severity"] == "error"} == refused


@pytest.mark.parametrize("name", ["containers", "unhealthy_service"])
def test_with_docker(docker_box, name):
    docker_box.engine.image(SMALL, "stoker-test/parity", "ENV LEVEL=image OWN=image FROM_IMAGE=image")
    serve = 'CMD ["sh", "-c", "mkdir /www; echo $GREETING > /www/greeting; exec httpd -f -h /www"]'
    docker_box.engine.image(SMALL, "stoker-test/parity-service", serve)
    skip_pulls(docker_box)
    compare(docker_box, name)


def test_cancelling(box):
    box.env["CANCEL_ME"] = str(sign := box.top / "cancel-me")
    job = ParityJob(box, JOBS["cancelling"])
    real = job.seen_on_the_real_runner(job.start_on_the_real_runner("--cancel-when", sign))
    sign.unlink()
    started = job.start_on_stoker()
    until(sign.exists, "the step to start")
    started.process.send_signal(signal.SIGINT)
    assert_alike(JOBS["cancelling"], real, job.seen_on_stoker(started))


def test_the_manual_gives_the_count_and_explains_each_difference():
    page = " ".join((ROOT / "docs/reference/compatibility.md").read_text().split())
    assert f"compare {sum(len(job['behaviours']) for job in JOBS.values())} behaviours" in page
    assert [words for job in JOBS.values() for words in job.get("differences", {}).values() if words not in page] == []
