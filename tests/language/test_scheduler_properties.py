"""Properties that hold for any graph of jobs, in whichever order they end."""

import json
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st
from support.seeded import seeded

from stoker.engine.graph import Graph
from stoker.protocol.events import Finished
from stoker.workflow.loader import WorkflowSource, load
from stoker.workflow.selection import JobSelection

CONDITIONS = ["success()", "success()", "always()", "failure()", "!cancelled()", "false"]


@st.composite
def job_tables(draw, may_call):
    jobs = {}
    for index in range(draw(st.integers(1, 5 if may_call else 2))):
        job = {"if": draw(st.sampled_from(CONDITIONS)), "needs": [name for name in jobs if draw(st.booleans())]}
        legs = {"n": list(range(draw(st.integers(1, 3))))}
        job["strategy"] = {"matrix": legs, "fail-fast": draw(st.booleans()), "max-parallel": draw(st.integers(1, 3))}
        if draw(st.integers(0, 3)) == 0:
            job["concurrency"] = f"group-{may_call}"
        calls = may_call and draw(st.integers(0, 3)) == 0
        jobs[f"j{index}"] = job | ({"uses": "./c.yml"} if calls else {"runs-on": "x", "steps": [{"run": "x"}]})
    return jobs


def build_graph(jobs, called):
    callee = WorkflowSource("c.yml", json.dumps({"on": "workflow_call", "jobs": called}))
    workflow = load(WorkflowSource("w.yml", json.dumps({"on": "push", "jobs": jobs})), lambda *_: callee)
    return Graph(workflow, {"github": {}, "inputs": {}, "vars": {}}, {}, JobSelection(), None, lambda *_: "", None)


def should_run(node):
    """Apply GitHub's rules for `if`, which consider every ancestor and not only the direct needs."""
    results, queue = set(), list(node.job.needs)
    while queue:
        other = node.instance.nodes[queue.pop()]
        results.add(other.result)
        queue += other.job.needs
    return {"success()": results <= {"success"}, "failure()": "failure" in results, "false": False}.get(
        node.job.condition.source, True
    )


@seeded(150)
@given(job_tables(True), job_tables(False), st.randoms(use_true_random=True), st.sampled_from([0, 0, 0.15]))
def test_every_run_ends_and_keeps_its_order_and_limits(jobs, called, random, cancel_chance):
    graph, seen, waiting, failed = build_graph(jobs, called), Counter(), [], False
    while True:
        while graph.decisions:
            decision = graph.decisions.popleft()
            task, node = decision.task, decision.task.node
            seen[decision.kind, task] += 1
            if decision.kind in ("launch", "join"):
                waiting.append(decision)
            if decision.kind == "launch":
                assert seen["queue", task] == 1
                assert not seen["end", task]
                assert not graph.root.stopped_by_force
                assert all(seen["end", leg] for name in node.job.needs for leg in node.instance.nodes[name].tasks)
                assert sum(leg.in_flight for leg in node.tasks) <= node.expansion.max_parallel
                assert (
                    graph.root.stop_reason == "" or node.job.condition.source == "always()" or node.instance.task.node
                )
        if not waiting:
            break
        if random.random() < cancel_chance:
            graph.cancel(graph.root, "it was interrupted", force=random.random() < 0.3)
        elif (picked := waiting.pop(random.randrange(len(waiting)))).kind == "join":
            graph.admit(picked.task)
        else:
            stopped = seen["stop", picked.task]
            conclusion = "cancelled" if stopped else random.choice(["success", "success", "failure"])
            failed |= conclusion == "failure"
            graph.finish(picked.task, Finished(conclusion))

    assert seen["end", graph.root] == 1
    assert all(count == 1 for (kind, _), count in seen.items() if kind in ("queue", "launch", "end"))
    assert all(seen["end", task] for _, task in list(seen))
    if graph.root.stop_reason:
        assert graph.root.outcome.conclusion == "cancelled"
    else:
        assert (graph.root.outcome.conclusion == "failure") == failed
        assert all(bool(node.expansion) == should_run(node) for node in graph.root.inner.nodes.values())
