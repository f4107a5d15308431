"""`skip = true`, which leaves legs to another system."""

from support.server import RUNNERS, Server

SKIP = '\n[runners."macos-*"]\nskip = true\n'


def test_legs_are_left_out_and_the_jobs_that_need_them_go_on(box):
    box.trusts = False
    box.write("stoker.toml", SKIP)
    box.steps("- run: mark never", job="runs-on: macos-14", head="on: workflow_call", name="mac.yml")
    box.jobs("""
        some:
          strategy: {max-parallel: 1, matrix: {os: [macos-13, ubuntu-latest, macos-14]}}
          runs-on: ${{ matrix.os }}
          concurrency: {group: g, cancel-in-progress: true}
          steps: [run: 'mark ${{ matrix.os }}']
        call:
          uses: ./.github/workflows/mac.yml
        gate:
          needs: [some, call]
          steps: [run: "mark ${{ join(needs.*.result) }}"]
    """)
    result = box.run()
    assert result.jobs == {
        "some (macos-13)": "skipped",
        "some (ubuntu-latest)": "success",
        "some (macos-14)": "skipped",
        "call / a": "skipped",
        "gate": "success",
    }
    assert box.marks == ["ubuntu-latest", "success,success"]
    assert "3 left out" in result.text
    assert "left out by 'skip = true' under [runners.\"macos-*\"]" in result.text
    (planned,) = box.stoker("plan", "w.yml", "--json").json["workflows"]
    assert [job["name"] for job in planned["jobs"]] == ["some (ubuntu-latest)", "call", "gate"]
    assert [job["name"] for job in planned["skipped"] if job["left_out"]] == ["some (macos-13)", "some (macos-14)"]
    assert box.run("mac.yml").json["runs"][0]["conclusion"] == "skipped"


def test_a_rerun_of_failed_jobs_keeps_those_behind_a_leg_that_is_left_out(box):
    box.write("stoker.toml", SKIP)
    box.jobs("""
        mac:
          runs-on: macos-14
          steps: [run: mark never]
        behind:
          needs: mac
          steps: [run: mark behind]
        bad:
          steps: [run: exit 1]
    """)
    box.run(status=1)
    box.stoker("rerun", "--failed", status=1)
    assert box.marks == ["behind"]


def test_an_untrusted_file_cannot_bring_a_leg_back(box):
    box.trusts = False
    box.write("stoker.toml", SKIP.replace("true", "false"))
    box.steps("- run: x")
    assert "stoker trust" in box.stoker("plan", status=2).err


def test_a_leg_stays_left_out_after_a_restart_without_the_setting(box):
    box.jobs("""
        mac:
          runs-on: macos-14
          steps: [run: mark never]
        behind:
          needs: mac
          steps: [run: mark started; await go]
        last:
          needs: behind
          steps: [run: mark last]
    """)
    box.commit()
    with Server(box, runners=RUNNERS + SKIP) as server:
        (run,) = server.push()
        box.marked("started")
        server.kill()
        server.file.write_text(server.file.read_text().replace(SKIP, ""))
        server.start()
        box.mark("go")
        ended = server.wait(run)
        assert "it is left out by" in server.http.get(f"/runs/{run}").text
    assert [job["conclusion"] for job in (ended, *ended["jobs"])] == ["success", "skipped", "success", "success"]
