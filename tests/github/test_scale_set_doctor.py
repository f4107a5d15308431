"""`stoker doctor` checks each scale set's connection, and changes nothing on GitHub."""

import pytest
from support.github_api import GRANTED

from stoker.config import files
from stoker.server.scale_sets import doctor as checks


@pytest.fixture
def doctor(box, hub):
    def run(tables, *flags, login="app", status=0):
        text = f'{hub.table(login)}[runners."cpu*"]\ngpus = 0\n{tables}'
        result = box.stoker("doctor", "--config", box.write("service.toml", text, box.top), *flags, status=status)
        assert not hub.asked("(POST|PATCH|DELETE) /service|/queue")
        return result

    return run


def table(hub, label, more=""):
    return f'[scale_sets.{label}]\nurl = "{hub.url}"\n{more}\n'


def test_sets_that_would_work_are_described(hub, doctor):
    existing, folder = hub.add_set("cpu", updates_disabled=False), hub.light_runner()
    hub.open_session("cpu")
    tables = table(hub, "cpu") + table(hub, "cpu-2", f'runner = "{folder}"\ngroup = "gpus"\nrerun_lost = true')
    first, second = doctor(tables, "--json").json["scale_sets"]
    hardware = 'no GPU (from [runners."cpu*"])'
    common = {"url": hub.url, "result": "pass", "connected": True, "hardware": hardware, "pools": ["local"]}
    assert first == common | {"label": "cpu", "id": existing.id, "runner_version": "2.330.0", "runner_folder": None}
    assert second == common | {"label": "cpu-2", "id": None, "runner_version": None, "runner_folder": str(folder)}
    printed = doctor(tables, login="token").out
    assert f"passed  {hardware} in local; runner 2.330.0; the set exists" in printed
    assert f"runner from {folder}; 'stoker serve' will create the set" in printed


def test_each_fault_is_reported_for_its_set(hub, doctor):
    hub.granted, hub.release.sha256 = GRANTED | {"organization_self_hosted_runners": "write"}, None
    runner = f'runner = "{hub.light_runner()}"'
    faults = {
        "cpu-group": ('group = "missing"', "has no runner group 'missing'"),
        "cpu-download": ("", "no runner for Linux that has a checksum"),
        "cpu-folder": ('runner = "/nowhere"', "/nowhere/bin/Runner.Listener is not a program"),
        "cpu-rerun": (f"{runner}\nrerun_lost = true\ncomment = true", "the App lacks actions: write, for"),
        "gpu": (runner, "and this machine has"),
    }
    tables = "".join(table(hub, label, more) for label, (more, _) in faults.items())
    tables += f'[scale_sets.cpu-repository]\nurl = "{hub.repository_url}"\n[runners.gpu]\ngpus = 1\n'
    faults["cpu-repository"] = "", "GitHub answered 403"
    report = doctor(tables, "--json", status=1).json
    assert {one["result"] for one in report["scale_sets"]} == {"fault"}
    findings = [one for one in report["findings"] if (one["check"], one["level"]) == ("scale_set", "fault")]
    for finding, (label, (_, words)) in zip(findings, faults.items(), strict=True):
        assert finding["message"].startswith(f'[scale_sets."{label}"]: ') and words in finding["message"]
        assert finding["advice"]


def test_an_empty_group_is_refused_before_github_is_asked(hub, doctor):
    assert "'group' in [scale_sets.cpu]" in doctor(table(hub, "cpu", 'group = ""'), status=2).err
    assert not hub.asked("GET .*runnergroups.*")


def test_a_login_that_is_missing_or_wrong_is_a_fault(box, hub, doctor):
    assert "has no login to GitHub" in doctor(table(hub, "cpu"), login=None, status=1).out
    box.env["LAB_TOKEN"] = "mistyped"
    printed = doctor(table(hub, "cpu"), login="token", status=1).out
    assert "401: Bad credentials" in printed and "check the credentials in [github]" in printed


def test_a_download_for_this_machine_needs_icu(box, hub, monkeypatch):
    def findings(more, library):
        monkeypatch.setattr(checks, "find_library", lambda name: library)
        text = f"{hub.table()}[runners.cpu]\ngpus = 0\n{table(hub, 'cpu', more)}"
        return checks.diagnose_scale_sets(files.load(None, box.write("service.toml", text, box.top)), None)[1]

    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(checks, "check_fit", lambda runner, inventory: None)
    assert ["libicu" in finding.advice for finding in findings("", None)] == [True]
    assert findings("", "libicuuc.so.72") == findings(f'runner = "{hub.light_runner()}"', None) == []
