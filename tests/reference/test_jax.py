"""JAX's ci.yml: pinned actions, three Pythons and the real pip, on stand-in packages."""

import hashlib
import os
import shutil
from pathlib import Path

import pytest
from reference import standins
from reference.standins import jobs_of, wheel
from support.shared import ROOT, needs_shared

pytestmark = needs_shared

VERSIONS = ("3.10", "3.11", "3.12")
PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
BACKEND = """
    import zipfile

    ABOUT = '''Metadata-Version: 2.1
    Name: jax
    Version: 1
    Provides-Extra: minimum-jaxlib
    Requires-Dist: jaxlib; extra == "minimum-jaxlib"
    '''

    def build_wheel(folder, config_settings=None, metadata_directory=None):
        with zipfile.ZipFile(f"{folder}/jax-1-py3-none-any.whl", "w") as archive:
            archive.writestr("jax-1.dist-info/METADATA", ABOUT)
            archive.writestr("jax-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n")
            archive.writestr("jax-1.dist-info/RECORD", "")
        return "jax-1-py3-none-any.whl"

    build_editable = build_wheel
"""
# pip caches nothing that it finds in a folder, so the stand-ins leave a download there in its place.
INSTALLED = """
    from importlib.metadata import distributions
    print("installed:", *sorted({one.metadata["Name"] for one in distributions()} - {"pip", "setuptools"}))
    Path.home().joinpath(".cache/pip").mkdir(parents=True, exist_ok=True)
    Path.home().joinpath(".cache/pip/download").touch()
"""
PRE_COMMIT = """
    inputs:
      extra_args: {default: --all-files}
    runs:
      using: composite
      steps:
        - {shell: bash, run: 'python -m pip install pre-commit && pre-commit run ${{ inputs.extra_args }}'}
"""


@pytest.fixture
def jax(docker_box):
    box = docker_box
    box.env["PATH"] += "".join(f":{folder}" for folder in ROOT.glob(".tools/python-*/bin"))
    for version in VERSIONS:
        in_pyenv = any(Path(box.env["PYENV_ROOT"]).glob(f"versions/{version}.*"))
        if not in_pyenv and not shutil.which(f"python{version}", path=box.env["PATH"]):
            pytest.skip(f"Python {version} is not installed; see .ci/setup/reference.sh")
    standins.install(box, "ci.yml")
    for name, text in {"pyproject.toml": PYPROJECT, "backend.py": BACKEND, "setup.py": ""}.items():
        box.write(name, text)
    box.write("build/test-requirements.txt", "pytest\n")
    box.write("docs/requirements.txt", "pytest\nsphinx\n")
    box.commit()
    wheels = box.top / "wheels"
    for name in ("wheel", "jaxlib", "tensorflow"):
        wheel(wheels, name)
    for name, command in {"pytest": "pytest", "sphinx": "sphinx-build", "pre_commit": "pre-commit"}.items():
        wheel(wheels, name, command, INSTALLED)
    box.env = {name: value for name, value in box.env.items() if not name.startswith(("PIP_", "PYTHON"))}
    box.env |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(wheels), "PIP_CONFIG_FILE": os.devnull, "UV_OFFLINE": "1"}
    box.env |= {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_NO_BUILD_ISOLATION": "0"}
    box.remote("pre-commit/action", {"action.yml": PRE_COMMIT})
    standins.configure(box, '[actions.replace]\n"pre-commit/action" = "pre-commit/action@main"\n')
    return box


def settings(call):
    return {name[4:]: value for name, value in call.env.items() if name.startswith("JAX_")}


def test_a_pull_request(jax):
    run = jax.start("run", "--json", "--event", "pull_request", "--branch", "change")
    run.process.wait(600)  # some twenty runs of pip
    jobs = {job.name: job for job in jobs_of(jax, run.finish())}
    lint, old, new, snippets, render, tf = (
        jobs.pop(name)
        for name in (
            "lint_and_typecheck",
            "build with 3.10 (py 3.10 on ubuntu-20.04-16core, x64=1)",
            "build with 3.12 (py 3.12 on ubuntu-20.04-16core, x64=0)",
            "Documentation - test code snippets (3.10)",
            "Documentation - render documentation (3.10)",
            "jax2tf_test (py 3.10 on ubuntu-latest, x64=0)",
        )
    )
    assert not jobs
    for job in (lint, old, new, snippets, render, tf):
        assert set(job.outcomes.values()) == {"success"}

    (linting,) = (call for step in lint.logs for call in lint.calls(step))
    assert (linting.line, linting.python) == ("pre-commit run --all-files", "3.11")

    files = (jax.repo / name for name in ("build/test-requirements.txt", "docs/requirements.txt", "setup.py"))
    digest = hashlib.sha256(b"".join(hashlib.sha256(file.read_bytes()).digest() for file in files)).hexdigest()
    for job, python, switch in ((old, "3.10", "1"), (new, "3.12", "0")):
        tests = job.call("Run tests")
        assert (tests.line, tests.python) == ("pytest -n auto --tb=short --maxfail=20 tests examples", python)
        assert settings(tests) == {
            **dict.fromkeys(("ENABLE_X64", "ENABLE_CUSTOM_PRNG", "THREEFRY_PARTITIONABLE"), switch),
            "NUM_GENERATED_CASES": "1",
            "ENABLE_CHECKS": "true",
            "SKIP_SLOW_TESTS": "true",
        }
        assert "installed: jax jaxlib pytest wheel\n" in job.logs["Run tests"]
        assert f"Linux-py{python}-pip-{digest}" in job.logs["pip cache"]
    assert f"Cache saved with the key: Linux-py3.12-pip-{digest}" in new.logs["Post pip cache"]

    pages, modules = snippets.calls("Test documentation")
    assert {"--doctest-glob=*.md", "docs"} < set(pages.args)
    assert "--doctest-modules" in modules.args
    assert settings(pages) == {"TRACEBACK_FILTERING": "off", "ARRAY": "1"}
    assert pages.env["XLA_FLAGS"] == "--xla_force_host_platform_device_count=8"
    assert render.call("Render documentation").args[-2:] == ["docs", "docs/build/html"]
    assert settings(tf.call("Run tests"))["NUM_GENERATED_CASES"] == "10"
    assert "installed: jax jaxlib pytest tensorflow wheel\n" in tf.logs["Run tests"]
    assert jax.leftovers() == []
