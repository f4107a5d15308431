"""A job that was lost may have used its token already, so it starts over only if that cannot write."""

import pytest
from support.server import Server


def crash_once(box, jobs):
    """`jobs` gives each job's further keys by its name. Each marks its name, and kills its worker the first time."""
    box.let_steps_kill()
    box.command(
        "crash-once", f"mark $1; mkdir {box.top}/$1 2>/dev/null || exit 0; kill-from-outside KILL $2; sleep 300"
    )
    box.jobs("\n".join(f"{name}:\n  {keys}\n  steps: [run: crash-once {name} $PPID]" for name, keys in jobs.items()))
    box.commit()


def repeated(box):
    return {name for name in box.marks if box.marks.count(name) > 1}


JOBS = {"usual": "", "reads": "permissions: read-all", "writes": "permissions: {contents: write}"}


@pytest.mark.parametrize(
    ("github", "expected"),
    [
        ("", {"usual", "reads"}),
        ('default_permissions = { contents = "write" }', {"reads"}),
        ('token_env = "LAB_TOKEN"\nshare_token = true\napi = "{url}"', set()),
    ],
    ids=["read by default", "write by default", "the operator's token"],
)
def test_under_serve(box, github, expected):
    crash_once(box, JOBS)
    server = Server(box, "[github]\n")
    # The service's reports go to its own port, which refuses them.
    server.file.write_text(server.file.read_text() + github.replace("{url}", server.url))
    server.env |= {"LAB_TOKEN": "any", "no_proxy": "*"}
    with server:
        server.wait(*server.push())
    assert (set(box.marks), repeated(box)) == (set(JOBS), expected)


def test_by_hand_with_a_token(box):
    crash_once(box, JOBS)
    box.run("--secret", "GITHUB_TOKEN", env=box.env | {"GITHUB_TOKEN": "made-up-token"}, status=3)
    assert (set(box.marks), repeated(box)) == (set(JOBS), {"usual", "reads"})


def test_a_job_that_held_a_secret_is_not_retried_even_if_the_secret_is_gone(box):
    box.steps("""
        - env: {KEY: '${{ secrets.KEY }}'}
          run: mark began; await deleted; kill-from-outside KILL $PPID; sleep 300
    """)
    box.let_steps_kill()
    box.commit()
    with Server(box) as server:
        server.put_secret("KEY", "hush-hush")
        (run,) = server.push()
        box.marked("began")
        server.stoker("secret", "remove", "KEY", "--repo", server.name)
        box.mark("deleted")
        server.wait(run)
    assert box.marks == ["began", "deleted"]
