"""The built-in astral-sh/setup-uv."""

import os
from importlib.metadata import version

from support.pythons import OLDER_UV, OWN_VERSION, UV_WHEELS, needs_older_uv, needs_python_3_10

MARK_UV = "mark $(uv --version | cut -d' ' -f2)"


def test_installed_packages_are_private_to_the_job_and_the_cache_is_pruned_and_saved(python_box):
    box = python_box
    box.write("sub/uv.toml", 'cache-dir = "own"')
    box.write("sub/requirements.txt", "probe")
    box.jobs("""
        a:
          steps:
            - uses: actions/checkout@v4
            - &setup
              id: uv
              uses: astral-sh/setup-uv@v8.0.0
              with: {enable-cache: true, working-directory: sub, tool-dir: ~/tools, tool-bin-dir: commands}
            - run: |
                uv pip install --system $WHEEL; mark $(probe); mark ${{ steps.uv.outputs.python-version }}
                uv venv; uv pip install $WHEEL; mark $(.venv/bin/probe)
                uv tool install $WHEEL; hash -r; mark $(which probe) $(probe)
                mkdir sub/own/unused; mark ${{ steps.uv.outputs.cache-hit }}
        b:
          needs: a
          steps:
            - uses: actions/checkout@v4
            - *setup
            - run: |
                ls sub/own/wheels-*; test ! -e sub/own/unused
                mark ${{ steps.uv.outputs.cache-key }} ${{ steps.uv.outputs.cache-hit }}
    """)
    text = box.run().text
    system, python, project, tool, first_hit, outputs = box.marks
    assert "/work/_python/" in system and not os.path.exists(system)
    assert python.startswith(f"{OWN_VERSION}.")
    assert "/repo/.venv/lib/" in project
    assert "/repo/sub/commands/probe " in tool and "/home/tools/probe/" in tool
    key, hit = outputs.split()
    assert (first_hit, hit) == ("false", "true") and f"Cache saved with the key: {key}" in text


@needs_python_3_10
def test_which_versions_activate_an_environment(python_box):
    box = python_box
    report = """mark $(python -c 'import sys; print(sys.version_info[1])') "${VIRTUAL_ENV#$PWD}" $UV_PYTHON"""
    box.write("sub/.tool-versions", f"uv {version('uv')}\npython 3.10 # a comment")
    box.steps(f"""
        - uses: actions/checkout@v4
        - {{uses: actions/setup-python@v5, with: {{python-version: '{OWN_VERSION}'}}}}
        - uses: astral-sh/setup-uv@v10.0.1
          with: {{working-directory: sub, version-file: .tool-versions}}
        - run: uv pip install --system $WHEEL; {report}; mark $(probe | grep -o 'lib/python3.10')
        - {{uses: astral-sh/setup-uv@v5, with: {{python-version: '3.10'}}}}
        - run: {report}
        - id: uv
          uses: astral-sh/setup-uv@v7
          with: {{python-version: '{OWN_VERSION}', activate-environment: true, working-directory: sub, venv-path: env/}}
        - run: {report}; [ $VIRTUAL_ENV = ${{{{ steps.uv.outputs.venv }}}} ]
    """)
    box.run()
    own = OWN_VERSION.partition(".")[2]
    assert box.marks == [f"{own}  3.10", "lib/python3.10", "10 /.venv 3.10", f"{own} /sub/env {OWN_VERSION}"]


@needs_older_uv
def test_another_release_comes_from_the_package_index(python_box):
    box = python_box
    box.env |= {"UV_FIND_LINKS": str(UV_WHEELS)}
    box.write("pyproject.toml", '[tool.uv]\nrequired-version = ">=0.7,<0.8"')
    box.steps(f"""
        - uses: actions/checkout@v4
        - {{id: uv, uses: astral-sh/setup-uv@v6, with: {{activate-environment: true}}}}
        - run: {MARK_UV} ${{{{ steps.uv.outputs.uv-version }}}} ${{{{ steps.uv.outputs.venv }}}}
        - run: uv pip install $WHEEL; uvx --version
        - {{uses: astral-sh/setup-uv@v6, with: {{version: '>=0.7'}}}}
        - run: {MARK_UV}
        - {{uses: astral-sh/setup-uv@v6, with: {{version: 0.7.x}}}}
        - run: {MARK_UV}
        - {{uses: astral-sh/setup-uv@v4}}
        - run: {MARK_UV}
        - {{uses: astral-sh/setup-uv@v7, with: {{version: '>=0.7', resolution-strategy: lowest}}}}
        - run: {MARK_UV}
    """)
    text = box.run().text
    assert box.marks == [f"{OLDER_UV} {OLDER_UV}", version("uv"), OLDER_UV, version("uv"), OLDER_UV]
    assert "Fetching uv >=0.7,<0.8" in text and "Fetching uv 0.7.x" not in text


def test_mistakes_are_explained(python_box):
    box = python_box
    box.write("empty.txt", "uvicorn==0.30.0")
    box.write("sub/uv.toml", "required-version = 0.9")
    mistakes = {
        "version: 0.0.99": "uv 0.0.99 is not on this machine, and could not be downloaded",
        "version: newest": "the input 'version': 'newest' is not a version of uv",
        "version-file: empty.txt": "empty.txt names no version of uv",
        "version-file: sub/uv.toml": "sub/uv.toml: 'required-version' must be a text",
        "python-version: 3.10": "write '3.10' in quotes",
    }
    steps = (f"- {{continue-on-error: true, uses: astral-sh/setup-uv@v7, with: {{{step}}}}}\n" for step in mistakes)
    box.steps("- uses: actions/checkout@v4\n" + "".join(steps))
    text = box.run().text
    assert [message for message in mistakes.values() if message not in text] == []
