"""Called workflows and composite actions."""

import shutil

CALLEE = """
    on:
      workflow_call:
        inputs:
          count: {type: number, default: 2}
          flag: {type: boolean}
          text: {type: string, required: true}
        secrets: {key: {required: false}}
        outputs: {answer: {value: '${{ jobs.inner.outputs.answer }}'}}
"""


def test_inputs_keep_their_type_and_outputs_come_back(box):
    box.jobs(
        """
        inner:
          outputs: {answer: '${{ inputs.text }}!'}
          env: {I: '${{ toJSON(inputs) }}', K: '${{ secrets.key }}/${{ secrets.OTHER }}'}
          steps: [{run: 'mark $I $K "[$OUTER]" ${{ github.workflow }}'}]
        """,
        CALLEE,
        "callee.yml",
    )
    box.jobs(
        """
        named:
          uses: ./.github/workflows/callee.yml
          with: {text: hi, flag: '${{ 1 == 1 }}'}
          secrets: {key: '${{ secrets.OTHER }}'}
        inherited:
          needs: named
          uses: ./.github/workflows/callee.yml
          with: {text: '${{ needs.named.outputs.answer }}', count: 5}
          secrets: inherit
        """,
        "name: Caller\non: push\nenv: {OUTER: x}",
    )
    assert box.run("--secret", "other=zq").jobs == {"named / inner": "success", "inherited / inner": "success"}
    assert box.marks == [
        '{ "count": 2, "flag": true, "text": "hi" } zq/ [] Caller',
        '{ "count": 5, "flag": false, "text": "hi!" } /zq [] Caller',
    ]


def test_a_job_inside_a_call_can_be_selected(box):
    box.jobs("one:\n  steps: [{run: mark one}]\ntwo:\n  steps: [{run: mark two}]", "on: workflow_call", "callee.yml")
    box.jobs("call:\n  uses: ./.github/workflows/callee.yml")
    assert [job["id"] for job in box.run("--job", "call/two").json["runs"][0]["jobs"]] == ["call/two"]
    assert box.marks == ["two"]


def test_workflows_and_actions_of_another_repository_work_offline_once_fetched(box):
    files = {
        ".github/workflows/outer.yml": "on: workflow_call\njobs: {deep: {uses: ./.github/workflows/inner.yml}}",
        ".github/workflows/inner.yml": "on: workflow_call\njobs: {a: {runs-on: ubuntu-latest, steps: [uses: $/act]}}",
        "act/action.yml": "runs: {using: composite, steps: [{shell: sh, run: '. $GITHUB_ACTION_PATH/do.sh'}]}",
        "act/do.sh": "mark remote",
    }
    remote = box.remote("org/shared", files)
    box.jobs("call:\n  uses: org/shared/.github/workflows/outer.yml@main")
    box.run()
    shutil.rmtree(remote)
    box.run()
    assert box.marks == ["remote", "remote"]


def test_a_call_that_cannot_be_fetched_fails_alone(box):
    box.jobs("call:\n  uses: org/absent/.github/workflows/x.yml@main\nother:\n  steps: [{run: mark ran}]")
    result = box.run(status=1)
    assert result.jobs == {"call": "failure", "other": "success"}
    assert "cannot fetch" in result.text


def test_composite_action(box):
    box.write(
        "act/action.yml",
        """
        inputs: {who: {default: '${{ github.job }}'}, n: {}}
        outputs: {said: {value: '${{ steps.s.outputs.v }}'}}
        runs:
          using: composite
          steps:
            - {id: s, shell: bash, run: 'echo v=${{ inputs.who }} >> $GITHUB_OUTPUT; echo E=file >> $GITHUB_ENV'}
            - {shell: bash, run: 'mark $E "[$INPUT_WHO${{ steps.outer.outcome }}]" ${{ toJSON(inputs.n) == 7 }}'}
            - {shell: bash, run: exit 1}
            - {shell: bash, run: mark skipped}
            - {shell: bash, run: mark inner-failure, if: failure()}
        """,
    )
    box.steps("""
        - {id: outer, uses: actions/checkout@v4}
        - {id: act, uses: ./act, with: {n: 7, typo: 1}, env: {E: step}, continue-on-error: true}
        - run: mark $E ${{ steps.act.outputs.said }} ${{ steps.act.outcome }} "[${{ steps.s.outcome }}]"
    """)
    assert "no input 'typo'" in box.run().text
    assert box.marks == ["step [] false", "inner-failure", "file a failure []"]


def test_a_composite_that_uses_itself_hits_the_nesting_limit(box):
    box.write("act/action.yml", "runs: {using: composite, steps: [uses: ./act]}")
    box.steps("- uses: actions/checkout@v4\n- uses: ./act")
    assert "nest deeper" in box.run(status=1).text


def test_an_error_in_an_action_names_its_file_and_line(box):
    box.write("act/action.yml", "runs:\n  using: composite\n  steps:\n    - run: x\n")
    box.steps("- uses: actions/checkout@v4\n- uses: ./act")
    assert "act/action.yml:4:7" in box.run(status=1).text


def test_a_string_is_refused_for_a_boolean_input(box):
    box.jobs("inner:\n  steps: [{run: mark ran}]", CALLEE, "callee.yml")
    for flag, status in (("'true'", 2), ("'${{ toJSON(true) }}'", 1)):
        box.jobs(f"call:\n  uses: ./.github/workflows/callee.yml\n  with: {{text: x, flag: {flag}}}")
        assert "is a boolean" in box.run(status=status).text
    assert box.marks == []


def test_the_last_call_that_succeeds_gives_the_outputs(box):
    inner = "inner:\n  outputs: {answer: '${{ inputs.text }}'}\n  steps: [{run: '[ ${{ inputs.text }} = good ]'}]"
    box.jobs(inner, CALLEE, "callee.yml")
    box.jobs("""
        call:
          strategy: {max-parallel: 1, matrix: {text: [good, bad]}}
          uses: ./.github/workflows/callee.yml
          with: {text: '${{ matrix.text }}'}
        after:
          needs: call
          if: always()
          steps: [{run: 'mark ${{ needs.call.outputs.answer }}'}]
    """)
    box.run(status=1)
    assert box.marks == ["good"]


def test_matrices_that_multiply_through_calls_are_refused_quickly(box):
    matrix = f"strategy: {{matrix: {{n: {list(range(256))}}}}}"
    for level in range(4):
        head = "on: workflow_call" if level else "on: push"
        box.jobs(f"a:\n  {matrix}\n  uses: ./.github/workflows/{level + 1}.yml", head=head, name=f"{level}.yml")
    box.steps("- run: mark never", head="on: workflow_call", name="4.yml")
    assert "more than 10,000 jobs" in box.stoker("plan", "--json", status=None).text


def test_a_call_whose_secrets_cannot_be_evaluated_fails_whatever_its_jobs_allow(box):
    box.jobs("inner:\n  continue-on-error: true\n  steps: [{run: mark ran}]", CALLEE, "callee.yml")
    box.jobs("""
        call:
          uses: ./.github/workflows/callee.yml
          with: {text: hi}
          secrets: {key: '${{ fromJSON(secrets.CONFIG).key }}'}
    """)
    result = box.run("w.yml", "--secret", "CONFIG=not-json", status=1)
    assert "w.yml:6:20: invalid JSON" in result.text
    assert box.marks == []
    box.run("w.yml", "--secret", 'CONFIG={"key": "a value"}')
    assert box.marks == ["ran"]
