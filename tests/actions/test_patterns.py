"""Seeded patterns select the same artifacts as in minimatch, and the same files as in @actions/glob."""

import json
import random
import subprocess

from support.node import TOOLKIT, find_node, needs_toolkit

from stoker.worker.files import globs
from stoker.worker.files.name_patterns import select_names

pytestmark = needs_toolkit

NAMES = "a b ab ba aab abab a-1 a-2 a-01 a-10 .a .b a.b A 1 a,b [a] {a} (a) !a #a a+b ]".split()
NAME_PIECES = """
    a b - 1 . * * ? [ab] [!a] [^b] [a-c] [c-a] []] [[]a[]] [[:digit:]] [[:upper:]b] \\[ \\{ , + {a,b} {,a} {a} {1..3}
    {01..10..9} {a..c} {a,{b,.}a} @(a|b) +(a|ab) *(a|b) ?(a) @(a|*(b)) @(.a|?)
""".split()
OTHER_NAME_PATTERNS = [
    "a-!(1|2)",
    "a-!(1)0",
    "*!(b)",
    "@(!(a))",
    "!(a)",
    "!!a*",
    "#a",
    "**/a*",
    "a/**",
    "**",
    "{**/a,b}",
]
FILES = ["a/x", "a/b/x", "a/b/.y", "a/b/c/x.o", ".h/x", "b/[x]", "b/]", "b/{a,b}", "b/@(a)", "x", "x.o"]
SEGMENTS = "a b c x .h * * ** ** ? *.o x* [ab] [!a] [[]x] []] \\[x\\] {a,b} @(a) a**".split()

MATCH_NAMES = (
    "const {minimatch} = await import('minimatch'); return input.names.filter((name) => minimatch(name, pattern));"
)
MATCH_FILES = """
    const glob = await import('@actions/glob');
    process.chdir(input.folder);
    const globber = await glob.create(pattern, {excludeHiddenFiles: true, matchDirectories: false});
    return await globber.glob();
"""


def real_results(code, patterns, **given):
    """Run JavaScript that returns a list for each `pattern`. The few on which a library crashes are left out."""
    program = f"""
        const input = JSON.parse((await import('fs')).readFileSync(0)), results = [];
        for (const pattern of input.patterns) results.push(await (async () => {{ {code} }})().catch(() => null));
        console.error(JSON.stringify(results));
    """
    command = [find_node(20), "--input-type=module", "--eval", program]
    data = json.dumps({"patterns": patterns, **given})
    done = subprocess.run(command, input=data, cwd=TOOLKIT, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    results = zip(patterns, json.loads(done.stderr), strict=True)
    results = [(pattern, found) for pattern, found in results if found is not None]
    assert len(results) > 0.8 * len(patterns)
    return results


def test_artifact_names():
    chance = random.Random(1)
    patterns = [
        chance.choice(["", "", "!"]) + "".join(chance.choices(NAME_PIECES, k=chance.randint(1, 3))) for _ in range(1000)
    ]
    for pattern, names in real_results(MATCH_NAMES, patterns + OTHER_NAME_PATTERNS, names=NAMES):
        assert select_names(pattern, NAMES) == set(names), pattern


def test_paths(box):
    for name in FILES:
        box.write(name, folder=(folder := box.top / "files"))
    chance = random.Random(1)

    def line(*starts):
        path = "/".join(chance.choices(SEGMENTS, k=chance.randint(1, 3)))
        return chance.choice(starts) + path + chance.choice(["", "", "/"])

    patterns = ["\n".join([line("", "./"), line("", "!", "! ", "!!", "#"), line("", "!")]) for _ in range(300)]
    for pattern, files in real_results(MATCH_FILES, patterns, folder=str(folder)):
        parsed = globs.parse(pattern.split("\n"), folder, box.home)
        found = (path for root in globs.roots(parsed) for path, _ in globs.search(parsed, root, True, hidden=False))
        assert [str(path) for path in found if path.is_file()] == files, pattern
