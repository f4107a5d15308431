"""`stoker run --ref` and `--reuse`."""


def test_a_commit_runs_with_its_own_workflow_and_files_and_the_working_tree_stays(box):
    steps = "- uses: actions/checkout@v4\n- run: mark %s $(cat file) $GITHUB_REF $GITHUB_SHA"
    box.steps(steps % "old", head="on: {push: {paths: [file]}}")
    box.write("file", "first")
    first = box.commit()
    box.git("branch", "release")
    second = box.commit("a commit that the filter does not match")
    (box.repo / ".github/workflows/w.yml").unlink()
    box.steps(steps % "uncommitted", name="new.yml")
    box.write("file", "edited")

    box.run("--ref", "release")
    assert box.run("--ref", "main").json == {"runs": []}
    box.run("new.yml", "--ref", "HEAD")

    assert box.marks == [f"old first refs/heads/release {first}", f"uncommitted first refs/heads/main {second}"]
    assert (box.repo / "file").read_text() == "edited" and not (box.store / "snapshots" / first).exists()
    assert "--ref: there is no branch, tag or commit 'v9'" in box.run("--ref", "v9", status=2).text


def test_needed_jobs_are_taken_from_an_earlier_run_with_their_outputs_and_artifacts(box):
    jobs = """
        build:
          strategy: {matrix: {arch: [%s]}}
          outputs: {version: "${{ steps.s.outputs.version }}"}
          steps:
            - {id: s, run: 'mark build ${{ matrix.arch }}; echo version=$GITHUB_RUN_ID | tee $GITHUB_OUTPUT > wheel'}
            - {uses: actions/upload-artifact@v4, with: {name: wheel, path: wheel}}
        a:
          needs: build
          steps:
            - {uses: actions/download-artifact@v4, with: {name: wheel}}
            - run: mark a ${{ needs.build.outputs.version }} $(cat wheel)
        other:
          steps: [{run: "true"}]
    """
    box.jobs(jobs % "sm90")
    box.commit()
    box.run("--job", "a")

    assert box.run("--job", "a", "--reuse", 1).jobs == {"build (sm90)": "success", "a": "success"}
    box.stoker("rerun", 2)
    assert box.marks == ["build sm90", *["a 1 version=1"] * 3]

    box.jobs(jobs % "gfx942")
    assert "was of other code" in box.run("--job", "a", "--reuse", 2).err
    assert box.marks[4:] == ["build gfx942", "a 3 version=3"]

    box.run("--job", "other")
    assert "'build' did not run in run 4" in box.run("--job", "a", "--reuse", 4, status=2).text
    assert "add --job ID" in box.run("--reuse", 1, status=2).text
