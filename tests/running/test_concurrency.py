"""Several commands on one store: concurrency groups, and cancelling from outside."""

HOLDS = "- run: mark start $N; await go; mark end $N"


def start(box, number, *flags):
    return box.start("run", "--json", "--env", f"N={number}", *flags)


def test_a_new_run_supersedes_the_one_that_waits_for_the_group(box):
    box.steps(HOLDS, head="on: push\nconcurrency: Deploy")
    first = start(box, 1)
    box.marked("start 1")
    second = start(box, 2)
    second.wait_for_output("waits for the concurrency group 'Deploy'")
    third = start(box, 3)
    assert "superseded" in second.finish(1).text
    box.mark("go")
    first.finish()
    third.finish()
    assert box.marks == ["start 1", "go", "end 1", "start 3", "end 3"]


def test_cancel_in_progress_waits_for_the_clean_up(box):
    box.steps(
        "- run: mark start $N; [ $N = 2 ] || sleep 300\n- {if: always(), run: sleep 0.3; mark cleanup $N}",
        job="concurrency: {group: '${{ github.ref }}', cancel-in-progress: true}",
    )
    first = start(box, 1)
    box.marked("start 1")
    start(box, 2).finish()
    assert first.finish(1).jobs == {"a": "cancelled"}
    assert box.marks == ["start 1", "cleanup 1", "start 2", "cleanup 2"]


def test_a_killed_holder_frees_its_group(box):
    box.steps("- run: mark start $N; [ $N = 2 ] || sleep 300", head="on: push\nconcurrency: one")
    first = start(box, 1)
    box.marked("start 1")
    second = start(box, 2)
    second.wait_for_output("waits for")
    first.process.kill()
    assert second.finish().jobs == {"a": "success"}


def test_legs_queue_in_their_group(box):
    job = "strategy: {matrix: {n: [1, 2, 3]}}\nconcurrency: {group: GPU, queue: max}"
    box.steps("- run: mark ${{ matrix.n }}; sleep 0.1; mark ${{ matrix.n }}", job)
    box.run("--jobs", 4)
    assert box.marks == list("112233")


def test_a_group_that_would_wait_for_itself_fails(box):
    box.steps("- run: mark ran", job="concurrency: same", head="on: push\nconcurrency: same")
    assert "wait forever" in box.run(status=1).text


def test_cancel_from_another_terminal(box):
    box.steps(f"{HOLDS}\n- {{if: cancelled(), run: mark cleanup}}")
    run = start(box, 1)
    box.marked("start 1")
    assert box.stoker("cancel", "--json").json == {"id": 1, "cancelling": True}
    assert run.finish(1).jobs == {"a": "cancelled"}
    assert box.marks == ["start 1", "cleanup"]


def test_cancel_workflow_action_ends_only_older_runs_of_the_branch(box):
    box.steps(f"- uses: styfle/cancel-workflow-action@0.12.1\n{HOLDS}")
    box.commit()
    old, elsewhere = start(box, 1), start(box, 2, "--branch", "other")
    box.marked("start 1")
    box.marked("start 2")
    box.commit("newer")
    new = start(box, 3)
    assert old.finish(1).jobs == {"a": "cancelled"}
    box.mark("go")
    assert new.finish().jobs == elsewhere.finish().jobs == {"a": "success"}


def test_many_commands_share_a_new_store(box):
    box.empty_store = None
    box.steps("- run: mark ${{ github.run_number }}; touch own; [ $(ls | wc -l) = 1 ]")
    runs = [start(box, number) for number in range(8)]
    assert sorted(run.finish().json["runs"][0]["id"] for run in runs) == [*range(1, 9)]
    assert sorted(box.marks) == list("12345678")
