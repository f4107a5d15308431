"""The order in which jobs start: `needs`, matrices, and what happens when a job fails."""


def test_a_job_starts_once_its_own_needs_are_met(box):
    box.jobs("""
        slow:
          steps: [{run: await next}]
        quick:
          steps: [{run: mark quick}]
        next:
          needs: quick
          steps: [{run: mark next}]
    """)
    assert set(box.run().jobs.values()) == {"success"}


def test_a_failure_of_any_ancestor_counts_in_a_jobs_condition(box):
    box.jobs("""
        a:
          steps: [{run: exit 1}]
        b:
          needs: a
          if: always()
          steps: [{run: 'mark b ${{ needs.a.result }}'}]
        plain:
          needs: b
          steps: [{run: mark plain}]
        on-failure:
          needs: b
          if: failure()
          steps: [{run: mark on-failure}]
    """)
    assert box.run(status=1).jobs == {"a": "failure", "b": "success", "plain": "skipped", "on-failure": "success"}
    assert box.marks == ["b failure", "on-failure"]


def test_a_leg_with_continue_on_error_fails_alone(box):
    box.jobs("""
        a:
          strategy: {matrix: {soft: [true, false]}}
          continue-on-error: ${{ matrix.soft }}
          steps: [{run: 'if ${{ matrix.soft }}; then mark failing; exit 1; fi; await failing; sleep 0.5'}]
        b:
          needs: a
          steps: [{run: 'mark ${{ needs.a.result }}'}]
    """)
    assert box.run().jobs == {"a (true)": "failure", "a (false)": "success", "b": "success"}
    assert box.marks == ["failing", "success"]


def test_fail_fast_cancels_running_and_queued_legs(box):
    box.jobs("""
        a:
          strategy: {max-parallel: 2, matrix: {n: [1, 2, 3]}}
          steps:
            - run: if [ ${{ matrix.n }} = 1 ]; then await up 2; exit 1; fi; mark up ${{ matrix.n }}; sleep 300
            - {if: cancelled(), run: 'mark cancelled ${{ matrix.n }}'}
        b:
          needs: a
          if: always()
          steps: [{run: 'mark ${{ needs.a.result }}'}]
    """)
    jobs = box.run("--jobs", 8, status=1).jobs
    assert jobs == {"a (1)": "failure", "a (2)": "cancelled", "a (3)": "cancelled", "b": "success"}
    assert box.marks == ["up 2", "cancelled 2", "failure"]


def test_limits_on_parallel_jobs(box):
    def most_at_once(strategy, *flags):
        box.clear_marks()
        box.steps("- run: mark 1; sleep 0.3; mark -1", job=f"strategy: {{{strategy}matrix: {{n: [1, 2, 3, 4]}}}}")
        box.run(*flags)
        return max(sum(map(int, box.marks[:end])) for end in range(9))

    assert most_at_once("max-parallel: 1, ", "--jobs", 8) == 1
    assert most_at_once("", "--jobs", 2) <= 2
    box.steps("- run: mark ${{ matrix.n }}; await 1; await 2; await 3", job="strategy: {matrix: {n: [1, 2, 3]}}")
    box.clear_marks()
    box.run("--jobs", 3)


def test_matrix_and_runner_from_outputs(box):
    box.jobs("""
        a:
          outputs: {m: '{"include": [{"k": "x"}, {"k": "y"}]}', runner: ubuntu-24.04, empty: '[]'}
          steps: [{run: 'true'}]
        b:
          needs: a
          name: leg ${{ matrix.k }} of ${{ strategy.job-total }}
          runs-on: ${{ needs.a.outputs.runner }}
          strategy: {matrix: '${{ fromJSON(needs.a.outputs.m) }}'}
          steps: [{run: 'true'}]
        c:
          needs: a
          strategy: {matrix: {k: '${{ fromJSON(needs.a.outputs.empty) }}'}}
          steps: [{run: 'true'}]
    """)
    result = box.run(status=1)
    assert result.jobs == {"a": "success", "leg x of 2": "success", "leg y of 2": "success", "c": "failure"}
    assert "axis 'k' has no values" in result.text


def test_job_timeout_cleans_up_and_fails_the_run(box):
    box.steps(
        """
        - run: sleep 300
        - {if: failure(), run: mark failure}
        - {if: cancelled(), run: mark cancelled}
        """,
        job="timeout-minutes: 0.02",
    )
    result = box.run(status=1)
    assert (box.marks, result.json["runs"][0]["conclusion"]) == (["cancelled"], "failure")
    assert "timed out" in result.text


def test_a_job_that_no_runner_takes_does_not_stop_the_others(box):
    box.jobs("""
        a:
          strategy: {matrix: {os: [windows-latest, ubuntu-latest, h100]}}
          runs-on: ${{ matrix.os }}
          steps: [{run: 'sleep 0.3; mark ${{ matrix.os }}'}]
    """)
    text = box.run(status=3).text
    assert box.marks == ["ubuntu-latest"]
    assert "asks for Windows" in text
    assert "H100 GPUs, and this machine has no GPU" in text
    assert '[runners."h100"]' in text


def test_a_selected_job_runs_its_needs_and_force_overrides_its_condition(box):
    box.jobs("""
        build:
          steps: [{run: mark build}]
        other:
          steps: [{run: mark other}]
        test:
          needs: build
          if: github.actor == 'nobody'
          strategy: {matrix: {py: ['3.10', '3.11'], gpu: [{arch: a}, {arch: b}]}}
          steps: [{run: 'mark ${{ matrix.py }} ${{ matrix.gpu.arch }}'}]
    """)
    box.run("--job", "test", "--force", "--matrix", "py=3.10", "--matrix", "gpu.arch=b")
    assert box.marks == ["build", "3.10 b"]


def test_an_environment_gives_a_notice_that_its_rules_do_not_apply(box):
    box.steps("- run: mark ran", job="environment: production")
    assert "environment 'production' do not apply" in box.run().text
