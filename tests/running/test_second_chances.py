"""`[verdicts] retry`, and keeping the workspace of a job that failed."""

import re
from pathlib import Path

from support import hosts

from stoker.supervisor.kept_workspaces import MAX_KEPT

RETRY = "[verdicts]\nretry = true\n[runners.'ubuntu-*']\ngpus = 0"


def tries(result):
    (run,) = result.json["runs"]
    jobs = sorted(run["retried"] + run["jobs"], key=lambda job: job["name"])
    return [f"{job['name']} {job['conclusion']}" for job in jobs]


def test_an_infrastructure_error_is_retried_once_on_another_gpu_if_there_is_one_unless_the_job_deploys(box):
    hosts.amd_host(box.host, 2)
    box.write("stoker.toml", RETRY)
    box.command("offline", "echo 'curl: (6) Could not resolve host: example.com'; exit 6")
    box.jobs(f"""
        heals:
          runs-on: gpu-1
          steps: [{{run: 'mark $STOKER_GPUS; [ $(wc -l < {box.top}/mark) = 2 ] || offline'}}]
        stays:
          needs: heals
          runs-on: gpu-2
          steps: [{{run: offline}}]
        deploys:
          environment: live
          steps: [{{run: offline}}]
        wrong:
          steps: [{{run: exit 1}}]
    """)
    assert tries(box.run(status=1)) == [
        "deploys failure",
        *("heals failure", "heals success"),
        *("stays failure", "stays failure"),
        "wrong failure",
    ]
    assert sorted(box.marks) == ["renderD128", "renderD129"]


def test_a_known_flaky_test_is_retried_but_not_beside_a_new_failure(box):
    box.write("stoker.toml", RETRY)
    box.steps(f"""
        - run: |
            mark try; [ $(($(wc -l < {box.top}/mark) % 2)) = 0 ] && outcome=passed || outcome=failed
            printf 'test,outcome\\nflaky,%s\\nsteady,%s\\n' $outcome ${{STEADY:-passed}} > results.csv
            [ $outcome = passed ]
    """)
    box.commit()
    assert tries(box.run(status=1)) == ["a failure"]
    assert tries(box.run()) == ["a success"]
    box.commit()
    assert tries(box.run()) == ["a failure", "a success"]
    box.commit()
    assert tries(box.run("--env", "STEADY=failed", status=1)) == ["a failure"]


def test_the_workspaces_of_the_last_failed_jobs_are_kept_until_gc(box):
    box.steps(
        "- run: echo ${{ matrix.status }} > core; exit ${{ matrix.status }}",
        f"strategy: {{fail-fast: false, max-parallel: 1, matrix: {{status: {list(range(MAX_KEPT + 2))}}}}}",
    )
    output = box.stoker("run", "--keep-workspace", status=1).text
    paths = list(dict.fromkeys(map(Path, re.findall(r"workspace is kept on \S+, in (\S+)", output))))
    assert len(paths) == MAX_KEPT + 1 and not paths[0].exists()
    assert [int((path / "core").read_text()) for path in paths[1:]] == list(range(2, MAX_KEPT + 2))
    assert box.stoker("gc", "--days", 0, "--json").json["removed"]["workspaces"] == MAX_KEPT
    assert not any(path.exists() for path in paths)
