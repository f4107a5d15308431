import os
import subprocess
import sys
import zipfile

import pytest

from stoker.worker.actions.builtin.python_versions import request_for

VERSION = "{}.{}".format(*sys.version_info)


@pytest.fixture(autouse=True)
def wheel(box):
    """A package to install without a network, and an activated environment of the user's to keep it out of."""
    path = box.top / "probe-1-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("probe.py", "def main(): print(__file__)")
        archive.writestr("probe-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: probe\nVersion: 1\n")
        archive.writestr("probe-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr("probe-1.dist-info/entry_points.txt", "[console_scripts]\nprobe = probe:main\n")
        archive.writestr("probe-1.dist-info/RECORD", "")
    users = box.top / "users"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", users], check=True)
    base = os.path.dirname(os.path.realpath(sys.executable))
    box.env |= {"WHEEL": str(path), "VIRTUAL_ENV": str(users), "PATH": f"{users}/bin:{box.env['PATH']}:{base}"}
    box.env |= {"UV_OFFLINE": "1", "PIP_NO_INDEX": "1"}
    yield
    assert not list(users.rglob("probe*"))


@pytest.mark.parametrize(
    ("action", "install"),
    [
        ("actions/setup-python@v5", "pip install $WHEEL"),
        ("astral-sh/setup-uv@v6", "uv pip install --system $WHEEL"),
        ("astral-sh/setup-uv@v6", "python -m pip install $WHEEL"),
    ],
)
def test_installed_packages_are_removed_with_the_job(box, action, install):
    box.steps(f"""
        - {{uses: {action}, with: {{python-version: '{VERSION}'}}}}
        - run: |
            {install}
            mark $(probe); mark $(python -c 'import sys, ssl, sqlite3; print("%s.%s" % sys.version_info[:2])')
    """)
    box.run()
    assert "/work/_python/" in box.marks[0]
    assert not os.path.exists(box.marks[0])
    assert box.marks[1] == VERSION


def test_a_projects_own_environment_wins(box):
    box.steps(f"""
        - {{uses: actions/setup-python@v5, with: {{python-version: '{VERSION}'}}}}
        - uses: astral-sh/setup-uv@v6
        - run: uv venv; uv pip install $WHEEL; mark $(.venv/bin/probe); python -m venv plain; plain/bin/pip --version
    """)
    box.run()
    assert "/repo/.venv/lib/" in box.marks[0]


def test_version_file_and_outputs(box):
    box.write(".python-version", f"{VERSION}\n")
    box.steps("""
        - uses: actions/checkout@v4
        - {id: py, uses: actions/setup-python@v5}
        - run: mark ${{ steps.py.outputs.python-version }}; [ $(which python) = $pythonLocation/bin/python ]
    """)
    box.run()
    assert box.marks[0].startswith(f"{VERSION}.")


def test_unavailable_python(box):
    box.steps("- {uses: actions/setup-python@v5, with: {python-version: '3.99'}}")
    assert "Python 3.99 is not on this machine" in box.run(status=1).text


@pytest.mark.parametrize(
    ("written", "request_"),
    [("3.x", "3"), ("3.12.x", "3.12"), ("pypy3.10", "pypy@3.10"), (">=3.9 <3.12", ">=3.9,<3.12"), ("3.14-dev", "3.14")],
)
def test_version_spellings(written, request_):
    assert request_for(written, freethreaded=False) == request_
