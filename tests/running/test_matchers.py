"""Problem matchers."""

import json

GCC = {
    "owner": "gcc",
    "pattern": [
        {"regexp": r"^(.*):(\d+):(\d+): (\w+): (.*)$", "file": 1, "line": 2, "column": 3, "severity": 4, "message": 5}
    ],
}
STYLISH = {
    "owner": "stylish",
    "severity": "warning",
    "fromPath": "src/project.json",
    "pattern": [
        {"regexp": r"^(\S+\.cu)$", "file": 1},
        {"regexp": r"^\s+(?<unused>-)?(\d+) (.*)$", "line": 1, "message": 2, "loop": True},
    ],
}


def write_matchers(box, name, matchers):
    box.write(name, matchers if isinstance(matchers, bytes) else json.dumps({"problemMatcher": matchers}))


def annotations(box, matchers, *outputs, flags=()):
    """Run a job with these matchers and one step that prints each output. Return the job's annotations."""
    write_matchers(box, "m.json", matchers)
    box.write("src/k.cu")
    for number, output in enumerate(outputs):
        box.write(f"out{number}", output.encode())
    steps = "".join(f'- run: sed "s|@|$PWD|" out{number}\n' for number in range(len(outputs)))
    box.steps(f"- uses: actions/checkout@v4\n- run: echo ::add-matcher::m.json\n{steps}")
    box.run(*flags)
    (job,) = box.stoker("show", "--json").json["jobs"]
    return [tuple(entry.get(key) for key in ("level", "file", "line", "message")) for entry in job["annotations"]]


def test_single_lines(box):
    output = """before
\x1b[01m\x1b[Ksrc/k.cu:3:7: \x1b[31merror:\x1b[0m no such thing
@/src/../src/k.cu:4:1: Warning: absolute
/etc/passwd:1:1: error: outside
gone.cu:5:1: error: missing
src/k.cu:6:1: note: no such severity
after"""
    assert annotations(box, [GCC], output) == [
        ("error", "src/k.cu", 3, "no such thing"),
        ("warning", "src/k.cu", 4, "absolute"),
        ("error", "", 1, "outside"),
        ("error", "", 5, "missing"),
    ]
    log = box.stoker("logs").out
    places = [log.index(text) for text in ("before", "src/k.cu:3:7: error: no such", "no such severity", "after")]
    assert places == sorted(places)


def test_a_loop_lasts_until_a_line_breaks_it(box):
    output = "k.cu\n  1 one\n  2 two\n\n  3 orphan\nk.cu\nsrc/k.cu:9:1: error: other\n  4 orphan\nk.cu\n  5 five\n"
    found = annotations(box, [STYLISH, GCC], output, "  6 another step")
    assert [annotation[2:] for annotation in found] == [(1, "one"), (2, "two"), (9, "other"), (5, "five")]
    assert found[0][:2] == ("warning", "src/k.cu")


def test_several_lines_without_a_loop(box):
    patterns = [{"regexp": "^Traces"}, {"regexp": r"line (\d+)", "line": 1}, {"regexp": "^E (.*)", "message": 1}]
    output = "Traces\nTraces\nline 1\nE first\nE again\nTraces\nline 2\n\nE apart\n"
    assert annotations(box, [{"owner": "py", "pattern": patterns}], output) == [("error", "", 1, "first")]


def test_removing_and_adding_again(box):
    commands = ("::remove-matcher owner=GCC::", "##[add-matcher]@/m.json", "::add-matcher::m.json")
    output = "".join(f"{line}\nf:{n}:1: error: e\n" for n, line in enumerate((*commands, "::remove-matcher::m.json")))
    assert [annotation[2] for annotation in annotations(box, [GCC], output)] == [1, 2]


def test_a_matcher_cannot_cut_a_secret_out_of_its_mask(box):
    matcher = {"owner": "m", "pattern": [{"regexp": "^got (...)", "message": 1}]}
    assert annotations(box, [matcher], "got hunter22", flags=("--secret", "S=hunter22"))[0][3] == "***"


def test_an_endless_search_removes_its_matcher(box):
    slow = {"owner": "slow", "pattern": [{"regexp": r"^(?:(a|aa)+)+\1b$", "message": 1}]}
    found = annotations(box, [slow, GCC], f"{'a' * 5000}cb\n" * 50 + "f:1:1: error: still seen")
    assert [annotation[3] for annotation in found] == [
        "The problem matcher 'slow' is too slow, and was removed",
        "still seen",
    ]


def test_a_file_may_have_a_bom_comments_and_trailing_commas(box):
    text = '\ufeff// mine\r\n{"ProblemMatcher": [{"owner": "m", "pattern": [{"regexp": "a//b,]", "message": "0",},]}]}'
    assert annotations(box, text.encode(), "xa//b,]") == [("error", "", None, "a//b,]")]


def test_a_bad_file_fails_the_step(box):
    cases = [
        (b"{", "not a file of problem matchers"),
        ([GCC, GCC], "is there twice"),
        ([GCC | {"severity": "fatal"}], "has the severity 'fatal'"),
        ([{"owner": "m", "pattern": [{"regexp": "(", "message": 1}]}], "invalid regexp"),
        ([{"owner": "m", "pattern": [{"regexp": "x", "message": 1}]}], "group 1, which its regexp lacks"),
        ([{"owner": "m", "pattern": [{"regexp": "x", "message": 0, "loop": True}]}], "'loop' only on the last"),
        ([{"owner": "m", "pattern": [{"regexp": "x"}]}], "no pattern that sets 'message'"),
    ]
    for number, (matchers, _) in enumerate(cases):
        write_matchers(box, f"{number}.json", matchers)
    box.steps(
        "- uses: actions/checkout@v4\n- run: echo ::add-matcher::${{ matrix.file }}.json",
        f"strategy: {{fail-fast: false, matrix: {{file: {list(range(len(cases)))}}}}}",
    )
    assert set(box.run(status=1).jobs.values()) == {"failure"}
    jobs = {job["matrix"]["file"]: job for job in box.stoker("show", "--json").json["jobs"]}
    for number, (_, cause) in enumerate(cases):
        assert cause in jobs[number]["annotations"][0]["message"]
