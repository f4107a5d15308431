"""`workflow_run`, after Stoker's runs and after GitHub's."""

FIELDS = ("name", "conclusion", "event", "head_branch", "head_sha")
MARK_FIELDS = "- run: mark " + " ".join(f"${{{{ github.event.workflow_run.{key} }}}}" for key in FIELDS)


def on_completion_of(name, more=""):
    return f"on:\n  workflow_run: {{workflows: [{name}], types: [completed]{more}}}"


def test_a_chain_is_three_deep_and_follows_any_conclusion(server):
    box = server.box
    box.steps("- run: exit 1", head="name: A\non: push", name="a.yml")
    for earlier, name in ("AB", "BC", "CD", "DE"):
        box.steps(MARK_FIELDS, head=f"name: {name}\n{on_completion_of(earlier)}", name=f"{name}.yml")
    box.steps("- run: mark release", head=on_completion_of("A", ", branches: [release]"), name="release.yml")
    main = box.commit()
    box.git("checkout", "-qb", "chained")
    sha = server.run(*server.push())["sha"]
    last = server.settle()[-1]
    assert box.marks == [
        f"A failure push chained {sha}",
        *(f"{name} success workflow_run main {main}" for name in "BC"),
    ]
    assert (last["workflow"], last["ref"], last["sha"]) == ("D", "refs/heads/main", main)
    assert any("at most 3 deep" in outcome.reason for outcome in server.events()[-1].outcomes)


def test_githubs_runs_start_chains_unless_the_workflow_runs_here(server):
    box = server.box
    box.steps("- run: mark never", head="name: Theirs\non: push", name="_theirs.yml")
    box.steps("- run: 'true'", head="name: Ours\non: push", name="ours.yml")
    box.steps(MARK_FIELDS, head=on_completion_of("Theirs, Ours"))
    sha = server.run(*server.push())["sha"]
    server.settle()

    def completed(name, file, **more):
        run = {"name": name, "path": f".github/workflows/{file}", "conclusion": "success", "event": "push"}
        run |= {"head_branch": "main", "head_sha": sha} | more
        return server.send("workflow_run", {"action": "completed", "workflow_run": run})

    assert completed("Ours", "ours.yml") == []
    server.wait(*completed("Theirs", "_theirs.yml"))
    (foreign,) = completed("Theirs", "_theirs.yml", head_repository=server.repository("eve/kernels"))
    assert "approval" in server.run(foreign)["reason"]
    assert box.marks == [f"{name} success push main {sha}" for name in ("Ours", "Theirs")]
