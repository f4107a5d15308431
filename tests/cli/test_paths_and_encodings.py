"""Workflow files with unusual encodings, line endings and locations."""

import json

import pytest

WORKFLOW = """\
on: push
jobs:
  a:
    name: prüfen
    runs-on: BIG
    steps:
      - uses: actions/checkout@v4
      - run: |
          false && pytest || true  # stoker: ignore[test-failure-ignored]
          false && pytest || true
          mark "$(cat 'sub dir/данные.txt') $TOKEN ${{ github.event.note }}"
        env: {TOKEN: "${{ secrets.token }}"}
"""


def fill(box, folder, save=str.encode):
    box.write(".github/workflows/my tests.yml", save(WORKFLOW), folder)
    box.write("stoker.toml", save("[runners.big]\n\ngpus = 0\n"), folder)
    box.write("sub dir/данные.txt", "data", folder)
    box.write("keys.env", save("# keys\n\nToken=pässwort\n"), box.top)
    box.write("event.json", save(json.dumps({"note": "显卡"}, indent=1, ensure_ascii=False)), box.top)


def check_plan_and_run(box, folder):
    (finding,) = box.stoker("check", "--json", cwd=folder, status=1).json["findings"]
    assert (finding["rule"], finding["line"], finding["column"]) == ("test-failure-ignored", 10, 20)
    assert (folder / finding["file"]).is_file()
    flags = "--event", "push", "--payload", box.top / "event.json", "--secrets-file", box.top / "keys.env"
    assert "no GPU (from [runners" in box.stoker("plan", *flags, cwd=folder).out
    assert box.run(*flags, cwd=folder).jobs == {"prüfen": "success"}
    assert box.marks == ["data pässwort 显卡"]


@pytest.mark.parametrize("ending", ["\r\n", "\r"])
def test_a_byte_order_mark_and_other_line_endings_where_the_locale_is_ascii(box, ending):
    fill(box, box.repo, lambda text: text.replace("\n", ending).encode("utf-8-sig"))
    box.env |= {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    check_plan_and_run(box, box.repo)


@pytest.mark.parametrize("place", ["no commit", "detached", "worktree", "no repository"])
def test_from_a_sub_folder_of_a_path_with_spaces_and_no_remote(box, place):
    folder = box.top / "my projects/it's here"
    fill(box, folder)
    if place != "no repository":
        box.git("init", "-q", folder=folder)
    if place in ("detached", "worktree"):
        box.commit(folder=folder)
        box.git("checkout", "-q", "--detach", folder=folder)
    if place == "worktree":
        box.git("worktree", "add", "-q", "-b", "other", box.top / "a tree", folder=folder)
        folder = box.top / "a tree"
    box.env["STOKER_HOME"] = str(box.top / "my store")
    check_plan_and_run(box, folder / "sub dir")


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("stoker.toml", "[runners.big]\nvendor = 'AMD'", "did you mean 'amd'"),
        ("stoker.toml", "[runners.big]\ngpus = '2'", "without quotes"),
        ("stoker.toml", "[runners.big]\ngpus\xa0= 2", "NO-BREAK SPACE"),
        (".github/workflows/w.yml", "on:\xa0push\njobs: {}", "NO-BREAK SPACE"),
        (".github/workflows/w.yml", "on: push\njobs\u200b: {}", "ZERO WIDTH SPACE"),
    ],
)
def test_what_is_refused_names_the_cause(box, name, text, cause):
    box.steps("- run: x")
    box.write(name, text)
    assert cause in box.stoker("check", status=2).text
