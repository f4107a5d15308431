"""ROCm JAX's nightly.yml: matrices over called workflows, then eight 8-GPU jobs whose script calls Docker."""

from itertools import product

from reference import standins
from reference.standins import MI250, jobs_of, program, put
from support.engines import FULL
from support.registry import registry
from support.shared import needs_shared

pytestmark = needs_shared

CI_BUILD = """
    devices = ["--device=/dev/kfd", "--device=/dev/dri", "--group-add", "video"]
    mount = ["-v", os.path.abspath("jax") + ":/jax", "-w", "/jax"]
    subprocess.run(["docker", "run", "--rm", *devices, *mount, args[1], "bash", "-c", args[3]], check=True)
    print("reports:", *os.listdir("jax/test_logs"), Path("jax/version").read_text())
"""
PYTEST = 'Path(args[1].partition("=")[2]).write_text(\'{"tests": []}\')'


def test_all_runs_and_the_upload_fails_as_on_github(docker_box):
    box = docker_box
    standins.machine(box, *[{"device_id": MI250}] * 8)
    standins.install(box, "nightly.yml", "build-wheels.yml", "build-docker.yml")
    put(box, "build/ci_build", program(CI_BUILD))
    sha = box.commit()
    jax = box.remote("rocm/jax", {"version": "tagged"})
    box.git("tag", "rocm-jaxlib-v0.6.0", folder=jax)
    box.write("version", "newer", jax)
    box.commit(folder=jax)
    box.engine.image(FULL, "ubuntu")
    image = box.engine.image(FULL, "jax", files={"/usr/local/bin/pytest": program(PYTEST)})
    for ubuntu, rocm in product(("22", "24"), ("641", "70")):
        box.engine("tag", image, f"ghcr.io/rocm/jax-ubu{ubuntu}.rocm{rocm}:{sha}")
    event = standins.payload(box, sender={"login": "nightly"})

    with registry(box) as logins:
        result = box.run("--event", "schedule", "--payload", event, "--secret", "GITHUB_TOKEN=token-1", status=1)
        assert logins() == ["nightly:token-1"]

    jobs = jobs_of(box, result)
    said = sorted(line for job in jobs for log in job.logs.values() for line in log.splitlines() if "for ROCm" in line)
    assert [line for line in said if not line.startswith(("echo", "##"))] == [
        "docker for ROCm 6.4.1, build ''",
        "docker for ROCm 7.0, build '16322'",
        "wheels for ROCm 6.4.1, build ''",
        "wheels for ROCm 7.0, build '16322'",
    ]
    legs = [job for job in jobs if job.id == "run-python-unit-tests"]
    assert {job.conclusion for job in jobs if job not in legs} == {"success"}
    assert sorted(tuple(job.matrix.values()) for job in legs) == sorted(
        product(("6.4.1", "7.0"), ("22", "24"), ("tests/sparse_test.py", "tests/linalg_test.py"))
    )
    for job in legs:
        rocm, ubuntu, file = job.matrix.values()
        step, report = f"Run tests with JSON report {file}", f"test-report-{file[6:-3]}.json"
        build, tests = job.calls(step)
        command = f"pytest --json-report --json-report-file=/jax/test_logs/{report} {file}"
        image = f"ghcr.io/rocm/jax-ubu{ubuntu}.rocm{rocm.replace('.', '')}:{sha}"
        assert build.args == ["test", image, "--test-cmd", command]
        assert (build.env["GPU_COUNT"], build.env["GFX"], build.env["ROCM_VERSION"]) == ("8", "gfx90a", rocm)
        assert (tests.line, tests.in_container) == (command, True)
        assert tests.nodes == ["kfd", *(f"renderD{128 + n}" for n in range(8))]
        assert f"reports: {report} tagged" in job.logs[step]
        assert "Login Succeeded" in job.logs["Authenticate to GitHub Container Registry"]
        assert [name for name, outcome in job.outcomes.items() if outcome != "success"] == ["Upload test reports"]
        assert f"pytest-report-{file}" in job.reason
        assert "slash" in job.reason or "'/'" in job.reason
    assert not (box.home / ".docker").exists()
    assert (box.engine.containers(), box.leftovers()) == ([], [])
