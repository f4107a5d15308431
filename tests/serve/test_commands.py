"""The commands that act on the server's runs."""

INPUTS = """
name: Tune
on:
  workflow_dispatch:
    inputs:
      size: {type: number, required: true}
      fast: {type: boolean}
      arch: {type: choice, options: [gfx90a, gfx942], default: gfx90a}
"""


def test_dispatch_takes_typed_inputs_and_refuses_others(server):
    box = server.box
    step = "- run: mark $GITHUB_REF '${{ toJSON(inputs.size) }} ${{ toJSON(inputs.fast) }} ${{ inputs.arch }}'"
    box.steps(f"{step} '${{{{ toJSON(github.event.inputs.fast) }}}}'", head=INPUTS)
    box.steps("- run: mark never", name="other.yml")
    box.git("branch", "tuning", box.commit())
    before = len(server.runs())
    refusals = {
        "size": ["w.yml"],
        "many": ["w.yml", "--input", "size=many"],
        "gfx942": ["w.yml", "--input", "size=1", "--input", "arch=gfx1"],
        "did you mean 'size'": ["w.yml", "--input", "sizes=1"],
        "not on workflow_dispatch": ["other"],
        "did you mean 'w.yml'": ["ww.yml"],
        "has no refs/heads/none": ["w", "--ref", "none"],
        "is not served here": ["w", "--repo", "acme/none"],
    }
    for words, started in [(words, box.start("dispatch", *given)) for words, given in refusals.items()]:
        assert words in started.finish(2).err
    assert len(server.runs()) == before
    given = ["--ref", "tuning", "--input", "size=8", "--input", "fast=true"]
    assert server.stoker("dispatch", "Tune", *given, "--wait", "--json").jobs == {"a": "success"}
    assert box.marks == ['refs/heads/tuning 8 true gfx90a "true"']


def test_runs_logs_cancel_and_rerun(server):
    box = server.box
    box.jobs("""
        build:
          outputs: {made: "${{ steps.s.outputs.made }}"}
          steps:
            - id: s
              run: mark build; echo made=$GITHUB_SHA >> $GITHUB_OUTPUT
        test:
          needs: build
          steps:
            - run: echo early; await go; echo late; mark $GITHUB_RUN_ATTEMPT ${{ needs.build.outputs.made }}
    """)
    (run,) = server.push()
    following = box.start("logs", "--follow")
    following.wait_for_output("[test] early")
    listed = box.stoker("runs", "--json").json["runs"][0]
    assert (listed["id"], listed["project"], listed["status"]) == (run, server.name, "in_progress")
    assert "still going" in server.stoker("rerun", run, status=2).err
    box.stoker("cancel")
    assert "[test] late" not in following.finish().out
    assert server.wait(run)["conclusion"] == "cancelled"

    box.steps("- run: mark a newer commit")
    box.commit()
    box.mark("go")
    assert server.stoker("rerun", run, "--failed", "--json").jobs == {"build": "success", "test": "success"}
    assert box.marks == ["build", "go", f"2 {listed['sha']}"]
