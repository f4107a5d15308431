"""The source follows the structure in docs/architecture.md, and the manual has no broken links."""

import ast
import graphlib
import re
import subprocess
import sys
from importlib.util import resolve_name

import pytest
from support.shared import ROOT

SOURCE = ROOT / "src/stoker"
FOR_ALL = {"disk_watch", "errors", "fast_imports", "files", "log", "retry", "unix_sockets", "wording", ""}
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]


def allowed_imports():
    """Return the packages that each package may import, from the table in docs/architecture.md.

    A package may use only those in earlier rows, so there is no cycle.
    """
    found = {}
    for name, uses in re.findall(r"^\| `([a-z_]+)` \|.*\|(.*)\|$", (ROOT / "docs/architecture.md").read_text(), re.M):
        named = set(found) if uses.strip() == "All" else re.findall(r"`(\w+)`", uses)
        found[name] = {name}.union(*(found[other] for other in named))
    return found


def module_name(path):
    return ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_name(path): path for path in SOURCE.rglob("*.py")}


def imported_modules(path):
    """The project's modules that a file imports anywhere: at the top, in a function, or only for type checking."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in MODULES)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), module_name(path.with_name("__init__.py")))
            for alias in node.names:
                if f"{base}.{alias.name}" in MODULES:
                    yield f"{base}.{alias.name}"
                elif base in MODULES:
                    yield base


@pytest.fixture(scope="module")
def imports():
    """What each module imports, by its path. Parsing the whole source is slow."""
    return {path: set(imported_modules(path)) for path in MODULES.values()}


def package_of(module):
    return module.removeprefix("stoker").lstrip(".").partition(".")[0]


def test_no_module_is_in_an_import_cycle(imports):
    graph = {name: imports[path] for name, path in MODULES.items()}
    assert "stoker.engine.policy" in graph["stoker.engine.interfaces"]
    graphlib.TopologicalSorter(graph).prepare()  # raises CycleError, which names the modules


def test_imports_go_one_way(imports):
    allowed = allowed_imports()
    assert set(allowed) == {path.parent.name for path in SOURCE.glob("*/__init__.py")}
    wrong = {
        f"{path.relative_to(SOURCE)} uses {used}"
        for package in allowed
        for path in (SOURCE / package).rglob("*.py")
        for used in map(package_of, imports[path])
        if used not in allowed[package] | FOR_ALL
    }
    assert sorted(wrong) == []


@pytest.mark.parametrize("command", ["plan", "check"])
def test_reading_a_workflow_loads_nothing_heavy_and_nothing_that_only_linux_has(box, command):
    box.steps("- run: 'true'")
    program = f"import sys\nfrom stoker.cli.app import invoke\ninvoke([{command!r}], None)\nprint(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], cwd=box.repo, env=box.env, text=True).split()
    assert "stoker.workflow.parse" in loaded
    assert {"numpy", "httpx", "starlette", "pynvml", "cryptography", "stoker.worker"} & set(loaded) == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_no_link_is_broken(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert anchor in anchors, file
    assert page.name == "README.md" or f"({page.relative_to(ROOT)})" in PAGES[0].read_text()
