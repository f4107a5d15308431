"""The built-in actions/setup-python."""

import os

from support.pythons import OWN_VERSION, needs_python_3_10

MARK_VERSION = """mark $(python -c 'import sys, ssl, sqlite3; print("%s.%s" % sys.version_info[:2])')"""
EXTENSION = """
    #include <Python.h>
    static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "built", PY_VERSION};
    PyMODINIT_FUNC PyInit_built(void) { return PyModule_Create(&module); }
"""


def test_the_python_is_private_to_the_job(python_box):
    box = python_box
    box.write("broken.py", "raise ValueError('no such kernel')")
    box.steps(f"""
        - uses: actions/checkout@v4
        - {{id: unnamed, uses: actions/setup-python@v5, with: {{cache: pip}}}}
        - run: |
            mark $(which pip); {MARK_VERSION}; mark "[${{{{ steps.unnamed.outputs.python-version }}}}$pythonLocation]"
            python broken.py 2>&1 | tail -n +2; echo {OWN_VERSION} > .python-version
        - {{id: py, uses: actions/setup-python@v6, with: {{pip-install: '--no-compile {box.env["WHEEL"]}'}}}}
        - run: |
            mark $(probe); mark ${{{{ steps.py.outputs.python-version }}}}
            [ $(which python) = ${{{{ steps.py.outputs.python-path }}}} ]
            [ $(which python) = $pythonLocation/bin/python ]; $pythonLocation/python -c 'import probe'
    """)
    text = box.run().text
    pip, version_on_path, unset, installed, version = box.marks
    assert "/work/_python/" in pip and "/work/_python/" in installed and not os.path.exists(installed)
    assert (version_on_path, unset) == (OWN_VERSION, "[]")
    assert version.startswith(f"{OWN_VERSION}.")
    assert "warning: No Python version is named" in text and "error: broken.py:1: no such kernel" in text


@needs_python_3_10
def test_several_versions_and_building_against_the_last(python_box):
    box = python_box
    box.write("built.c", EXTENSION)
    box.steps(f"""
        - uses: actions/checkout@v4
        - {{uses: actions/setup-python@v7, with: {{python-version: "{OWN_VERSION}.x\\n2.7 || 3.9.99 - 3.10"}}}}
        - {{id: aside, uses: actions/setup-python@v5, with: {{python-version: '>3.10', update-environment: false}}}}
        - uses: actions/setup-python@v5
        - run: |
            {MARK_VERSION}; mark $(pkg-config --modversion python3 python3-embed)
            for flags in "$(python3-config --includes)" "$(pkg-config --cflags python3)"; do
              cc -shared -fPIC $flags built.c -o built$(python3-config --extension-suffix)
              mark $(python -c 'import built; print(built.__doc__[:4])'); rm built.*.so
            done
            [ ${{LD_LIBRARY_PATH%%:*}} = $Python3_ROOT_DIR/lib ]
            mark $(which python{OWN_VERSION}); mark ${{{{ steps.aside.outputs.python-path }}}}
    """)
    box.run()
    assert box.marks[:4] == ["3.10", "3.10 3.10", "3.10", "3.10"]
    assert all("/work/_python/" in path for path in box.marks[4:])


def test_pips_cache_follows_its_dependency_files(python_box):
    box = python_box
    box.write("pyproject.toml", f'[project]\nrequires-python = "~={OWN_VERSION}, !=3.9.*"')
    setup = "{uses: actions/setup-python@v5, id: py, with: {python-version-file: pyproject.toml, cache: pip}}"
    use = "mark ${{ steps.py.outputs.cache-hit }} $(cat own/file); mkdir -p own; echo saved > own/file"
    job = f"  env: {{PIP_CACHE_DIR: own}}\n  steps:\n  - uses: actions/checkout@v4\n  - {setup}\n  - run: {use}"
    box.jobs(f"a:\n{job}\nb:\n  needs: a\n{job}")
    box.run()
    assert box.marks == ["false", "true saved"]


def test_mistakes_are_explained(python_box):
    box = python_box
    mistakes = {
        "v5, with: {python-version: '3.99'}": "Python 3.99 is not on this machine",
        "v5, with: {python-version: '>=3.9,<4'}": "the input 'python-version': '>=3.9,<4' is not a version of Python",
        "v5, with: {python-version-file: absent}": "the version file absent does not exist",
        "v6, with: {python-version: 3.x, pip-version: newest}": "the input 'pip-version' cannot be 'newest'",
        "v7, with: {python-version: 3.x, architecture: vax, pip-install: x}": "has no input 'pip-install'",
        "v3, with: {cache: pipenv}": "no file matches **/Pipfile.lock",
        "v5, with: {python-version: 3.x, cache: false}": "expected one of: pip, pipenv, poetry",
        "v5, with: {python-version: graalpy-24.1}": "cannot install graalpy-24.1, so the real actions/setup-python@v5",
    }
    box.steps("".join(f"- {{continue-on-error: true, uses: actions/setup-python@{step}}}\n" for step in mistakes))
    text = box.run().text
    assert [message for message in mistakes.values() if message not in text] == []
