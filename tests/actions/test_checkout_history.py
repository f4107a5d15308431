"""The refs, tags and history that a checkout gets. The expected values are those of the real action."""

import json

from support.server import Server

DESCRIBE = """
describe() {
    cd $1
    refs=$(git for-each-ref --format='%(refname:lstrip=-1)%(if)%(*objectname)%(then)*%(end)' refs/remotes refs/tags)
    mark $refs / $(git for-each-ref --format='%(refname:short)>%(upstream:short)' refs/heads) / \\
        $(git rev-list --count HEAD) $(git rev-parse --is-shallow-repository) / $(ls) / $2
}
"""
EVERYTHING = "far main side side2 far1 v1* v1.1 v3*"
CASES = [
    # The version, the inputs of each checkout into one folder, and then: remote branches and tags (* if annotated),
    # local branches with their upstream, the number of commits and whether they are cut off, the files, the output.
    ("v4", [{}], "main / main>origin/main / 1 true / a b n / refs/heads/main"),
    ("v4.1.7", [{"fetch-depth": 9}], "main / main>origin/main / 4 false / a b n /"),
    ("v4", [{"fetch-depth": 0, "ref": "refs/tags/v1.1"}], f"{EVERYTHING} / / 2 false / a b n / refs/tags/v1.1"),
    (
        "v4",
        [{"fetch-depth": 3, "fetch-tags": True}],
        "main v1.1 v3* / main>origin/main / 3 true / a b n / refs/heads/main",
    ),
    ("v7", [{"fetch-tags": True}], "main far1 v1* v1.1 v3* / main>origin/main / 1 true / a b n / refs/heads/main"),
    ("v7", [{"ref": "side"}], "side side2 / side>origin/side / 1 true / a b n / side"),
    ("v7", [{"ref": "v1"}], "v1* v1.1 / / 1 true / a b n / v1"),
    ("v7", [{}, {"fetch-depth": 3}, {"ref": "far"}], "far main far1 / far>origin/far / 1 true / a b n / far"),
    ("v7", [{}, {"fetch-depth": 3}], "main / main>origin/main / 3 true / a b n / refs/heads/main"),
    ("v7", [{}, {"fetch-depth": -1}], f"{EVERYTHING} / main>origin/main / 4 false / a b n / refs/heads/main"),
    ("v7", [{"sparse-checkout": "a", "submodules": "no"}], "main / main>origin/main / 1 true / a n / refs/heads/main"),
    ("v3", [{"sparse-checkout": "/b", "sparse-checkout-cone-mode": False}], "main / main>origin/main / 1 true / b /"),
    ("v2", [{"sparse-checkout": "a"}], "main / main>origin/main / 1 true / a b n /"),
]


def commit_number(box, number):
    box.write("n", str(number))
    return box.commit()


def test_depths_refs_tags_and_repeated_checkouts(box):
    steps, script = [], DESCRIBE
    for number, (version, checkouts, _) in enumerate(CASES):
        steps += ({"uses": f"actions/checkout@{version}", "with": one | {"path": f"p{number}"}} for one in checkouts)
        steps[-1]["id"] = f"s{number}"
        script += f"(describe p{number} ${{{{ steps.s{number}.outputs.ref }}}})\n"
    box.steps(json.dumps([*steps, {"run": script}]))
    box.write("a/file")
    box.write("b/file")
    first, second, third, _ = (commit_number(box, number) for number in range(4))
    box.git("tag", "-am", "one", "v1", first)
    box.git("tag", "v1.1", second)
    box.git("tag", "-am", "three", "v3")
    box.git("branch", "side", third)
    box.git("branch", "side2", second)
    box.git("branch", "far", box.git("commit-tree", "-p", first, "-m", "far", "HEAD^{tree}"))
    box.git("tag", "far1", "far")
    box.run()
    assert box.marks == [expected for *_, expected in CASES]


def test_the_runs_own_tag_by_version_and_the_refs_that_a_step_has_left(box):
    box.steps("""
        - uses: actions/checkout@v6.0.1
        - run: mark $(git cat-file -t v1); git tag made-here; git update-ref refs/remotes/origin/main/in-the-way HEAD
        - {uses: actions/checkout@v6.0.2, with: {fetch-depth: 0}}
        - run: mark $(git cat-file -t v1) $(git tag) $(git branch --remotes)
    """)
    box.commit()
    box.git("tag", "-am", "one", "v1")
    box.run("--tag", "v1")
    assert box.marks == ["commit", "tag v1 origin/main"]


def test_a_served_job_gets_the_branches_and_tags_that_were_pushed_after_its_start(box):
    box.steps("""
        - {uses: actions/checkout@v4, with: {path: run, fetch-depth: 0}}
        - run: mark started; await pushed
        - {uses: actions/checkout@v4, with: {path: run, fetch-depth: 0}}
        - {uses: actions/checkout@v4, with: {path: named, ref: main}}
        - run: mark $(cat run/n) $(git -C run tag) $(cat named/n)
    """)
    commit_number(box, 1)
    with Server(box) as server:
        (run,) = server.push()
        box.marked("started")
        box.git("tag", "new", commit_number(box, 2))
        box.mark("pushed")
        server.wait(run)
    assert box.marks[-1] == "1 new 2"
