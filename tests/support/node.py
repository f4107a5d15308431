"""Node, the Actions toolkit, and JavaScript actions for tests. `.ci/setup/actions.sh` installs the first two."""

import json
import os
import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[2] / ".tools"
TOOLKIT = TOOLS / "toolkit"
ARCH = {"x86_64": "x64", "aarch64": "arm64"}.get(os.uname().machine)
MARK = "const mark = (...words) => require('child_process').execFileSync('mark', words.map(String));\n"


@cache
def find_node(major):
    for path in (TOOLS / f"node-{major}/bin/node", shutil.which("node")):
        if path and os.path.exists(path) and subprocess.getoutput(f"{path} --version").startswith(f"v{major}."):
            return Path(path)
    return None


def needs_node(major=20):
    return pytest.mark.skipif(not find_node(major), reason=f"needs Node {major}; run .ci/setup/actions.sh")


needs_toolkit = pytest.mark.skipif(
    not (find_node(20) and (TOOLKIT / "node_modules/bundled").is_dir()),
    reason="needs the toolkit; run .ci/setup/actions.sh",
)


def configure(box, text):
    """Append text to the user's stoker.toml in the box."""
    with (box.home / ".config/stoker/stoker.toml").open("a") as file:
        file.write(f"{text}\n")


def _copy(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, target, follow_symlinks=False)


def give_node(box, *majors, settings=""):
    """Put Node in the tool cache, and turn downloads off. `settings` are further keys of [actions]."""
    configure(box, f'[actions]\nnode_mirror = ""\n{settings}')
    for major in majors or (20,):
        folder = box.store / f"tools/node/{major}.0.0"
        node = find_node(major).resolve()
        libraries = node.parents[1].glob("lib/*.so*") if node.is_relative_to(TOOLS.resolve()) else ()
        for path in (node, *libraries):  # copies, since a container sees nothing but the tool cache
            _copy(path, folder / ARCH / path.parent.name / path.name)
        (folder / f"{ARCH}.complete").touch()


def action(using="node20", head="", conditions=None, **stages):
    """Return the files of a JavaScript action, by name. Its scripts can call `mark`, and can read `env`."""
    runs = {"using": using} | {stage: f"{stage}.js" for stage in stages} | (conditions or {})
    scripts = {f"{stage}.js": f"{MARK}const env = process.env;\n{code}\n" for stage, code in stages.items()}
    return scripts | {"action.yml": f"{head}\nruns: {json.dumps(runs)}\n"}


_SCRIPT = """
const core = require('bundled/core'), fs = require('node:fs');
const script = core.getInput('script');
const ifUsed = (name) => (script.includes(`${name}.`) ? require(`bundled/${name}`) : {}); // each is slow to load
const [cache, artifact] = [ifUsed('cache'), ifUsed('artifact').default];
const mark = (...words) => fs.appendFileSync(MARKS, words.join(' ') + '\\n');
const attempt = (promise) => promise.catch((error) => error.message);
eval(`(async () => {${script}})()`).catch((error) => core.setFailed(error));
"""


def toolkit_action(box):
    """Publish the action `o/script@main`, which runs its input `script` with the real toolkit.

    The script can use `core`, `cache`, `artifact`, `fs`, `mark` and `attempt`.
    """
    folder = box.top / "remotes/o/script"
    folder.mkdir(parents=True)
    (folder / "node_modules").symlink_to(TOOLKIT / "node_modules")
    files = {
        "action.yml": "inputs: {script: {}}\nruns: {using: node20, main: main.js}",
        "main.js": _SCRIPT.replace("MARKS", json.dumps(str(box.top / "mark"))),
    }
    box.remote("o/script", files)


def script(code, **env):
    """Return a step, as one line, that runs this code with the action from `toolkit_action`."""
    return json.dumps({"uses": "o/script@main", "with": {"script": code}, "env": env})
