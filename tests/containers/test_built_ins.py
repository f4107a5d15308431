"""The built-in actions work on the host, and a container's steps as whichever user it has."""

import os
import sys

import pytest
from support.engines import FULL, SMALL, container
from support.users import USER, as_user

VERSION = "{}.{}".format(*sys.version_info)


@pytest.mark.parametrize("user", ["0", "1234"])
def test_file_ownership_is_switched_when_stoker_is_not_root(docker_box, user):
    box = docker_box
    box.write("script.sh", "echo original")
    box.steps(
        """
        - uses: actions/checkout@v4
        - run: |
            chmod +x script.sh; git status --short; git config --global user.name Someone
            umask 077; mkdir out ~/cached; echo secret > out/file; echo kept > ~/cached/file
            mkdir -p $RUNNER_TOOL_CACHE/tool/1 2> /dev/null || true
        - run: mark ${{ hashFiles('out/*') != '' }}; mkdir more
        - {uses: actions/upload-artifact@v4, with: {path: '${{ github.workspace }}/out'}}
        - {uses: actions/cache/save@v4, with: {path: ~/cached, key: k}}
        - {uses: actions/checkout@v4, with: {path: '${{ github.workspace }}'}}
        - run: mark $(ls); rm -r ~/cached; mkdir fetched
        - {uses: actions/download-artifact@v4, with: {name: artifact, path: fetched}}
        - {uses: actions/cache/restore@v4, with: {path: ~/cached, key: k}}
        - run: echo more >> fetched/file; mark $(cat fetched/file ~/cached/file); mkdir -p last/word
        """,
        job=container(box, box.engine.image(FULL), options=f"--user {user}"),
    )
    box.commit()
    as_user(box)
    assert "warning" not in box.run().text.lower()
    assert box.marks == ["true", "script.sh", "secret more kept"]
    assert box.leftovers() == []
    assert {path.stat().st_uid for path in (box.store / "tools").rglob("*")} <= {USER}


@pytest.fixture
def offline(docker_box):
    base = os.path.dirname(os.path.realpath(sys.executable))
    docker_box.env |= {"UV_OFFLINE": "1", "PATH": f"{docker_box.env['PATH']}:{base}"}
    return docker_box


def test_python_comes_from_the_image(offline):
    box = offline
    box.steps(
        """
        - run: touch requirements.txt
        - {id: py, uses: actions/setup-python@v5, with: {python-version: '3.11', cache: pip}}
        - {uses: astral-sh/setup-uv@v6, with: {activate-environment: true}}
        - run: |
            mark $(pip --version | cut -d' ' -f4) $(readlink $pythonLocation/lib/python3.11/os.py)
            touch $pythonLocation/bin/installed $VIRTUAL_ENV/installed; uv pip list
            mark $(python -c 'import sys; print(sys.prefix)')
        """,
        job=container(box, box.engine.image(FULL), options="--user 1234"),
    )
    as_user(box)
    box.run()
    assert box.marks[0].startswith("/__w/_python/")
    assert box.marks[0].endswith("/pip /usr/lib/python3.11/os.py")
    assert box.marks[1] == "/__w/repo/repo/.venv"


def test_python_comes_from_the_host_if_the_image_has_none(offline):
    box = offline
    box.engine.image(FULL, "no-python", "RUN rm -r /usr/bin/python3 /usr/lib/python3*\nENV LD_LIBRARY_PATH=/cuda")
    box.steps(
        f"""
        - {{uses: actions/setup-python@v5, with: {{python-version: '{VERSION}'}}}}
        - run: |
            pip --version
            mark $(python -c 'import json, sys; print("%s.%s" % sys.version_info[:2])') ${{LD_LIBRARY_PATH##*:}}
        """,
        job=container(box, "no-python"),
    )
    box.run()
    assert box.marks == [f"{VERSION} /cuda"]


def test_image_without_glibc_gets_a_clear_error(offline):
    offline.steps("- uses: astral-sh/setup-uv@v6", job=container(offline, SMALL))
    assert "does not start in the job's container" in offline.run(status=1).text
