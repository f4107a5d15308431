"""The `env` of runner entries."""

from support.engines import container
from support.forks import finished, fork_server, printed_lines, propose

ENTRIES = """
[runners."*"]
env = { A = "wide", B = "wide", C = "wide", API_TOKEN = "a-long-credential", STOKER_GPUS = "all" }
cancel_grace = 1
[runners."ubuntu-*"]
env = { B = "narrow", C = "narrow" }
[runners."other-*"]
env = { A = "other" }
"""
STEPS = """
- run: mark $A $B $C [$STOKER_GPUS]; echo $API_TOKEN
  env: {C: workflow}
"""


def test_env_merges_from_wider_entries_and_yields_to_the_workflow_and_the_lease(box):
    box.write("stoker.toml", ENTRIES)
    box.steps(STEPS)
    assert "a-long-credential" not in box.stoker("run").text + box.stoker("logs", 1).text
    assert box.marks == ["wide narrow workflow []"]


def test_env_reaches_a_job_s_container(docker_box):
    docker_box.write("stoker.toml", ENTRIES)
    docker_box.steps(STEPS, job=container(docker_box, env={"B": "container"}))
    docker_box.run()
    assert docker_box.marks == ["wide container workflow []"]


def test_a_fork_gets_only_its_own_entry_s_env_and_no_warm_cache(docker_box):
    docker_box.steps("- run: echo told $A-$B-$PIP_CACHE_DIR", head="on: pull_request")
    docker_box.commit()
    entries = 'env = { B = "own" }\n[runners."*"]\nenv = { A = "trusted" }'
    with fork_server(docker_box, entry=entries) as server:
        assert printed_lines(finished(server, *propose(server))["a"]) == ["-own-"]


def test_bad_names_and_values_are_reported_with_their_lines(box):
    box.steps("- run: 'true'")
    box.write("stoker.toml", '[runners.a.env]\nGOOD = "a-credential"\n"A-B" = "x"\nCOUNT = 1\n[runners.b]\nenv = "A=1"')
    text = " ".join(box.stoker("plan", status=2).err.split())
    assert "stoker.toml:3: 'env' in [runners.a]: 'A-B' cannot name a variable" in text
    assert "stoker.toml:4: 'env' in [runners.a]: the value of COUNT must be text" in text
    assert "stoker.toml:6: 'env' in [runners.b] must be a table" in text
    assert "a-credential" not in text
