"""The caches that the release has saved are restored, unless they name its job folders."""

import pytest
from support import release as released

release = pytest.fixture(scope="module")(released.release)


def test_only_a_cache_that_names_an_old_folder_is_refused(box, release):
    box.steps("""
        - {id: plain, uses: actions/cache@v4, with: {path: '${{ github.workspace }}/plain', key: plain}}
        - {id: venv, uses: actions/cache@v4, with: {path: venv, key: venv}}
        - {id: other, uses: actions/cache@v4, with: {path: other, key: other}}
        - {id: linked, uses: actions/cache@v4, with: {path: linked, key: linked}}
        - run: mark $(ls)
        - run: |
            echo built in /__w/pytorch/pytorch > plain
            echo "#!$PWD/venv/bin/python" > venv
            [ -e linked ] || echo "#!$LINKED" > linked
            [ -e other ] || echo "#!$OTHER" > other
    """)
    release.call(box.run, "--env", "OTHER=/__w/repo/repo/bin/python", "--env", "LINKED=/disk/2/work/repo/repo/bin")
    assert "The cache venv is not restored: its files name a job folder of an earlier release" in box.run().text
    box.run()
    assert box.marks == ["", "plain", "linked other plain venv"]
