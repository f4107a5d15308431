"""The source keeps to what docs/architecture.md says of it, and the manual's links lead somewhere."""

import ast
import re
import subprocess
import sys

import pytest
from support.shared import ROOT

SOURCE = ROOT / "src/stoker"
FOR_ALL = {"disk_watch", "errors", "files", "log", "wording", "__version__"}
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def allowed():
    """By package, in the table's order. A package may use only earlier ones, so there is no circle."""
    found = {}
    for name, uses in re.findall(r"^\| `(\w+)` \|.*\|(.*)\|$", (ROOT / "docs/architecture.md").read_text(), re.M):
        named = set(found) if uses.strip() == "All" else re.findall(r"`(\w+)`", uses)
        found[name] = {name}.union(*(found[other] for other in named))
    return found


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert getattr(node, "level", 0) < 2, f"{path} imports from a folder above by a relative name"
            for alias in node.names:
                top, *inner = ".".join(filter(None, [getattr(node, "module", ""), alias.name])).split(".")
                yield from inner[:1] if top == "stoker" else ()


def test_imports_go_one_way():
    may = allowed()
    assert set(may) == {path.parent.name for path in SOURCE.glob("*/__init__.py")}
    wrong = {
        f"{path.relative_to(SOURCE)} uses {used}"
        for package in may
        for path in (SOURCE / package).rglob("*.py")
        for used in imported(path)
        if used not in may[package] | FOR_ALL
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
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings], file
    assert page.name == "README.md" or f"({page.relative_to(ROOT)})" in PAGES[0].read_text()
