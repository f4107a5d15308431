"""A cloned repository's stoker.toml does nothing dangerous until it is trusted."""

import shutil

import pytest
from support.hosts import amd_host

COMMAND = "[health]\ncanary = false\ncommand = 'mark checked'\n"


@pytest.fixture(autouse=True)
def untrusted_checkout(box):
    box.trusts = False
    amd_host(box.host, 1)
    box.steps("- run: mark ran", "runs-on: gpu")


@pytest.mark.parametrize("command", ["run", "doctor", "plan"])
def test_nothing_runs_until_the_file_is_trusted(box, command):
    box.write("stoker.toml", f"[runners.gpu]\ngpus = 1\n{COMMAND}")
    refusal = box.stoker(command, status=2).err
    assert "stoker.toml:4" in refusal and "health.command" in refusal and "stoker trust" in refusal
    assert box.marks == []


@pytest.mark.parametrize(
    "text",
    [
        "[runners.gpu]\nsudo = true",
        "[runners.gpu]\nkeep = ['~/.ssh']",
        "[runners.gpu]\nretry_lost = true",
        "[git]\nhost = 'ext::sh'",
        "[pools.mine]\nkind = 'ssh'\nhosts = ['x']\noptions = ['-oProxyCommand=mark']",
        "[actions.replace]\n'actions/checkout' = 'other/checkout'",
        "[containers.images]\n'*' = 'other'",
        "health = {canary = false}",
    ],
)
def test_each_kind_of_dangerous_key_needs_trust(box, text):
    box.write("stoker.toml", text)
    assert "stoker trust" in box.stoker("plan", status=2).err


def test_trust_covers_one_text_in_one_checkout(box):
    box.write("stoker.toml", COMMAND)
    assert box.stoker("trust", "--json").json["keys"] == ["health.canary", "health.command"]
    box.run()
    assert box.marks == ["checked", "ran"]
    box.stoker("plan", cwd=shutil.copytree(box.repo, box.top / "copy"), status=2)
    box.write("stoker.toml", COMMAND.replace("checked", "edited"))
    box.stoker("rerun", status=2)
    box.write("stoker.toml", COMMAND)
    box.stoker("plan")
    box.stoker("trust", "--revoke")
    box.run(status=2)
    assert box.marks == ["checked", "ran"]


def test_hardware_entries_need_no_trust(box):
    box.write("stoker.toml", "[runners.gpu]\ngpus = 1\nvendor = 'amd'\nexclusive = true\n[runners.'cpu-*']\ngpus = 0")
    box.run()
    assert box.marks == ["ran"]


def test_a_file_given_with_config_needs_no_trust(box):
    box.write("stoker.toml", COMMAND)
    box.run("--config", "stoker.toml")
    assert box.marks == ["checked", "ran"]


def test_a_missing_or_broken_file_is_not_trusted(box):
    assert "there is no" in box.stoker("trust", status=2).err
    box.write("stoker.toml", "[health]\ncomand = 'x'")
    assert "did you mean 'command'" in box.stoker("trust", status=2).err
