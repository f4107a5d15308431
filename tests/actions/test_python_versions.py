"""How the set-up actions read versions, ranges and version files."""

import itertools
import json
import random
import subprocess
from functools import cache

import pytest
from packaging.specifiers import SpecifierSet
from support.node import TOOLKIT, find_node, needs_toolkit
from support.seeded import SCALE
from uv import find_uv_bin

from stoker.worker.actions.builtin.python.python_requests import parse_request, to_semver
from stoker.worker.actions.builtin.python.uv_versions import parse_uv_versions
from stoker.worker.actions.builtin.python.version_files import ProjectFile, python_versions, uv_version
from stoker.worker.actions.builtin.python.version_ranges import parse_range, parse_version

SEMVER_SCRIPT = """
const semver = require(process.argv[1]);
const [texts, versions, loose] = JSON.parse(require('fs').readFileSync(0, 'utf8'));
const parsed = versions.map(version => semver.parse(version));
console.log(JSON.stringify(texts.map(text => {
  if (semver.validRange(text, loose) === null) return null;
  const range = new semver.Range(text, loose);
  return parsed.filter(version => range.test(version)).map(String);
})));
"""
LABELS = ["alpha.2", "alpha.10", "beta.1", "rc.1"]
RELEASES = list(itertools.product((0, 3, 4), (0, 9, 10), (0, 1, 2)))
VERSIONS = [
    *(".".join(map(str, numbers)) for numbers in RELEASES),
    *(f"{release}-{label}" for release in ("3.9.1", "3.10.0", "4.0.0") for label in LABELS),
]


def generate_version(rng):
    parts = [str(number) for number in rng.choice(RELEASES)]
    given = rng.choice((0, 1, 2, 2, 2, 3, 3, 3))
    parts = parts[:given] + rng.choices("xX*", k=rng.randint(given == 0, 3 - given))
    label = f"-{rng.choice([*LABELS, '0'])}" if given == 3 and rng.random() < 0.4 else ""
    return rng.choice(["", "", "", "v"]) + ".".join(parts) + label + ("+build.1" if rng.random() < 0.05 else "")


def generate_alternative(rng):
    if rng.random() < 0.15:
        return f"{generate_version(rng)} - {generate_version(rng)}"
    signs = ["", "=", "<", "<=", ">", ">=", "~", "~>", "~=", "^"]
    words = [rng.choice(signs) + rng.choice(["", "", " "]) + generate_version(rng) for _ in range(rng.randint(1, 3))]
    return " ".join([*words, rng.choice(["!=3.9.1", "!=3.9.*", "latest", "3.09.x.1"])] if rng.random() < 0.1 else words)


@needs_toolkit
@pytest.mark.parametrize("skip_invalid", [False, True])
def test_ranges_match_the_semver_package(skip_invalid):
    rng = random.Random(1)
    texts = [" || ".join(generate_alternative(rng) for _ in range(rng.randint(1, 2))) for _ in range(1500 * SCALE)]
    command = [find_node(20), "-e", SEMVER_SCRIPT, TOOLKIT / "node_modules/semver"]
    expected = json.loads(subprocess.check_output(command, input=json.dumps([texts, VERSIONS, skip_invalid]).encode()))
    versions = list(map(parse_version, VERSIONS))
    for text, matching in zip(texts, expected, strict=True):
        parsed = parse_range(text, skip_invalid)
        assert (parsed and [str(version) for version in versions if version in parsed]) == matching, text


@pytest.mark.parametrize(
    ("text", "allow_prereleases", "accepted"),
    [
        ("3.14", False, ["3.14.0", "3.14.1"]),
        ("3.14", True, ["3.14.0b2", "3.14.0", "3.14.1"]),
        ("3.x", True, ["3.13.5", "3.14.0", "3.14.1"]),
        ("3.14-dev", False, ["3.14.0b2", "3.14.0", "3.14.1"]),
        ("3.14t-dev", False, ["3.14.0b2", "3.14.0", "3.14.1"]),
        ("3.14.0-beta.2", False, ["3.14.0b2"]),
        ("3.14.0-alpha - 3.14.0", False, ["3.14.0b2", "3.14.0"]),
    ],
)
def test_prereleases(text, allow_prereleases, accepted):
    request = parse_request(text, freethreaded=False, allow_prereleases=allow_prereleases, skip_invalid=False)
    known = ["3.13.5", "3.14.0b2", "3.14.0", "3.14.1", "3.15.0a1"]
    assert [version for version in known if parse_version(to_semver(version)) in request.versions] == accepted


@cache
def run_uv(*args):
    return subprocess.check_output([find_uv_bin(), "--no-config", "--no-cache", "--offline", "--managed-python", *args])


@pytest.mark.parametrize(
    ("text", "freethreaded", "key"),
    [
        ("3.9.5 || >3.12.4 <3.12.7", False, "cpython-3.12.6"),
        ("3.13.1t", False, "cpython-3.13.1+freethreaded"),
        ("<3.13.3", True, "cpython-3.13.2+freethreaded"),
        ("3.12t", False, ""),
        ("pypy3.9", False, "pypy-3.9.19"),
        ("pypy-3.9-v7.3.x", False, "pypy-3.9.19"),
        ("pypy-3.9-v7.2.0", False, ""),
    ],
)
def test_what_uv_is_asked_to_download(text, freethreaded, key):
    request = parse_request(text, freethreaded, allow_prereleases=False, skip_invalid=False)
    assert request.choose_download(lambda args: run_uv(*args)).partition("-linux")[0] == key


def test_a_request_for_uv_means_the_same_to_stoker_and_to_a_package_index():
    rng = random.Random(1)
    clauses = ["==3.9.*", "!=3.9.*", "!=3.9.1", "==3.9", "===3.9.1", "~=3.9", "~=3.9.1", ">3.9", "<=3.10", "<4", ">=3"]
    for text in (", ".join(pair) for pair in itertools.product(clauses, repeat=2)):
        expected = [release for release in RELEASES if ".".join(map(str, release)) in SpecifierSet(text)]
        assert [release for release in RELEASES if release in parse_uv_versions(text)] == expected, text
    for text in (generate_alternative(rng) for _ in range(200)):
        if semver := parse_range(text):
            (requirement,) = parse_uv_versions(text).requirements()
            finals = VERSIONS[: len(RELEASES)]
            expected = [version for version in finals if parse_version(version) in semver]
            assert list(SpecifierSet(requirement.removeprefix("uv")).filter(finals)) == expected, text


@pytest.mark.parametrize(
    ("name", "text", "versions"),
    [
        (".python-version", "# tested\n3.12/envs/main\n\n  pypy3.11 \n", ["3.12", "pypy3.11"]),
        ("ci/.tool-versions", "# python 2\nnodejs 24\npython\tv3.12.1 3.11.7 # both", ["3.12.1"]),
        ("pyproject.toml", "project = {requires-python = '>=3.10,<3.13'}", [">=3.10,<3.13"]),
        ("pyproject.toml", "[tool.poetry.dependencies]\npython = '^3.10'", ["^3.10"]),
        ("pyproject.toml", "project = 3", []),
        ("Pipfile", "[requires]\npython_version = '3.12'\npython_full_version = '3.12.1'", ["3.12.1"]),
    ],
)
def test_python_version_files(name, text, versions):
    assert python_versions(ProjectFile(name, text)) == versions


@pytest.mark.parametrize(
    ("name", "text", "version"),
    [
        ("uv.toml", "required-version = '==0.9.2'", "==0.9.2"),
        ("pyproject.toml", "project.dependencies = ['uv>=0.5']\ntool.uv.required-version = '~=0.9.0'", "~=0.9.0"),
        ("pyproject.toml", "[dependency-groups]\ndev = [{include-group = 'a'}, 'uvloop<1', 'uv<1; os_name']", "<1"),
        ("requirements.txt", "# uv==0.1\nuvicorn==0.30\nuv==0.9.2 \\\n  --hash=sha256:0", "==0.9.2"),
        ("uv.lock", "package = [{name = 'a', version = '1'}, {name = 'uv', version = '0.9.2'}]", "0.9.2"),
        (".tool-versions", "python 3.12.1\nuv v0.9.2", "0.9.2"),
    ],
)
def test_uv_version_files(name, text, version):
    assert uv_version(ProjectFile(name, text)) == version
    assert (0, 9, 2) in parse_uv_versions(version)
