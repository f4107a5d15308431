"""`stoker github-app`, with the stand-in for GitHub and a client in place of the browser."""

import base64
import html
import re
import subprocess
import tomllib

import httpx
import pytest
from support.github import Reply
from support.github_api import APP, APP_WEBHOOK_SECRET, key_text
from support.openapi import subscription_needs
from support.server import NAME

from stoker.config.additions import add_keys
from stoker.config.files import load
from stoker.errors import StokerError
from stoker.github.registration import credentials
from stoker.github.registration.manifest import EVENT_PERMISSIONS, build_manifest, form_address
from stoker.server.events.webhooks import read_webhook_secrets


def submit(browser, page):
    """Post a page's form, and return the address to which GitHub sends the browser."""
    action, manifest = (html.unescape(re.search(f'{name}="([^"]*)"', page)[1]) for name in ("action", "value"))
    return browser.post(action, data={"manifest": manifest}).headers["location"]


def test_an_app_is_made_from_another_machine_and_configured(box, site, monkeypatch):
    tables = f'[github]  # ours\nshare_token = false\n[repos."{NAME}"]\n[repos."acme/polled"]\npoll = 30\n'
    config, browser = box.write("service.toml", tables, box.top), httpx.Client(trust_env=False, verify=False)
    earlier = box.write(f".config/stoker/github-app-{APP}.pem", "an earlier key", box.home)
    flags = ("--org", "acme", "--url", "https://ci.example.org", "--event", "merge_group", "--api-url", site.api)
    command = box.start("github-app", *flags, "--config", config, "--json", stdin=subprocess.PIPE)
    command.wait_for_output("press Enter")
    returned = submit(browser, base64.b64decode(re.search(r"data:text/html;base64,(\S+)", command.text())[1]).decode())
    ((organisation, manifest),) = site.manifests.values()
    assert (organisation, manifest["public"]) == ("acme", False)
    assert manifest["hook_attributes"]["url"] == "https://ci.example.org/webhooks/github"
    reads = dict.fromkeys(("contents", "merge_queues", "metadata", "pull_requests"), "read")
    assert manifest["default_permissions"] == reads | {"checks": "write"}

    assert browser.get(f"{returned}x").status_code == 403
    site.fault("POST /app-manifests", Reply(502, b"Bad gateway"))
    command.process.stdin.write(f"{returned}x\n{returned}\n{returned}\n".encode())
    command.process.stdin.close()
    result = command.finish()
    assert "this command's state" in result.err and "To try again" in result.err and len(site.asked("conversions")) == 2
    key, secret = (box.top / result.json[name] for name in ("private_key_file", "webhook_secret_file"))
    assert key.read_bytes() == key_text() and earlier.read_text() == "an earlier key"
    assert key.stat().st_mode & 0o777 == secret.stat().st_mode & 0o777 == 0o600
    assert APP_WEBHOOK_SECRET not in result.text and "# ours" in config.read_text()
    monkeypatch.setenv("XDG_CONFIG_HOME", str(box.home / ".config"))
    settings = load(None, config)
    assert (settings.github.app_id, settings.github.api, settings.repos[NAME].poll_seconds) == (APP, site.api, 0)
    assert read_webhook_secrets(settings, {}) == {NAME: APP_WEBHOOK_SECRET.encode()}


def test_a_users_app_without_a_webhook_is_made_in_a_browser_on_this_machine(box, site):
    config = box.write("service.toml", f'[github]\napi = "{site.api}"\ntoken_env = "LAB_TOKEN"\n', box.top)
    before, browser = config.read_text(), httpx.Client(trust_env=False, verify=False)
    command = box.start("github-app", "--config", config)
    command.wait_for_output("press Enter")
    returned = submit(browser, browser.get(re.search(r"http://127\S+", command.text())[0]).text)
    assert "Go back to the terminal" in browser.get(returned).text
    printed = command.finish().out
    assert site.app_owner is None and config.read_text() == before
    assert f"app_id = {APP}" in printed and "/installations/new" in printed and "webhook" not in printed


@pytest.mark.parametrize(
    ("flags", "owner", "permissions", "table"),
    [
        (["--org", "acme"], "acme", {"organization_self_hosted_runners": "write"}, {"url": "/acme"}),
        (
            ["--repo", NAME, "--rerun-lost", "--comment"],
            None,
            dict.fromkeys(("administration", "actions", "pull_requests"), "write") | {"metadata": "read"},
            {"url": f"/{NAME}", "rerun_lost": True, "comment": True},
        ),
    ],
)
def test_an_app_for_runners_gets_just_what_its_printed_table_needs(box, hub, flags, owner, permissions, table):
    tables = '[server]\nurl = "https://ci.example.org"\n[runners.gpu]\ngpus = 0\n'
    config, browser = box.write("service.toml", tables, box.top), httpx.Client(trust_env=False, verify=False)
    command = box.start("github-app", "--runners", *flags, "--api-url", hub.api, "--config", config)
    command.wait_for_output("press Enter")
    returned = submit(browser, browser.get(re.search(r"http://127\S+", command.text())[0]).text)
    ((organisation, manifest),) = hub.manifests.values()
    assert (organisation, manifest["default_permissions"]) == (owner, permissions) and "hook_attributes" not in manifest
    browser.get(returned)
    lines = command.finish().out.strip().rpartition("\n\n")[2]
    assert tomllib.loads(lines) == {"scale_sets": {"gpu": table | {"url": hub.host + table["url"]}}}
    config.write_text(f"{config.read_text()}\n{lines}\n")
    assert box.stoker("doctor", "--config", config, "--json").json["scale_sets"][0]["result"] == "pass"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--runners", "add --org NAME or --repo"),
        ("--runners --repo kernels", "OWNER/NAME"),
        ("--runners --org other --repo acme/kernels", "cannot be installed on acme/kernels"),
        ("--runners --org acme --url https://ci.example.org", "has no webhook"),
        ("--org acme --comment", "add --runners"),
    ],
)
def test_flags_for_runners_that_do_not_fit_together_are_refused(box, hub, flags, words):
    assert words in box.stoker("github-app", *flags.split(), "--api-url", hub.api, status=2).err


def test_each_event_brings_the_permission_that_github_describes():
    needs = subscription_needs()
    titles = {"statuses": "commit statuses"}
    for event, permission in EVENT_PERMISSIONS.items():
        assert titles.get(permission, permission.replace("_", " ")) in needs[event], event


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: build_manifest("x" * 35, "", "", (), ()), "1 to 34"),
        (lambda: build_manifest("x", "", "", ["isues=write"], ()), "did you mean"),
        (lambda: build_manifest("x", "", "", ["issues"], ()), "issues=read"),
        (lambda: build_manifest("x", "", "", (), ["issues"]), "needs a webhook"),
        (lambda: form_address("https://github.com", "acme/kernels"), "not an organisation"),
    ],
)
def test_bad_input_is_refused_before_anything_is_created(call, words):
    with pytest.raises(StokerError, match=words):
        call()


def test_neither_a_configuration_nor_a_key_is_lost(tmp_path, monkeypatch):
    path = tmp_path / "stoker.toml"
    for text in ("github = { share_token = false }", "[github]\napp_id = 1"):
        path.write_text(text)
        with pytest.raises(StokerError):
            add_keys(path, {"github": {"app_id": 2}})
        assert path.read_text() == text
    path.chmod(0o640)
    add_keys(path, {"github": {"private_key_file": 'a "ü"'}, "git": {"host": "h"}})
    assert tomllib.loads(path.read_text()) == {
        "github": {"app_id": 1, "private_key_file": 'a "ü"'},
        "git": {"host": "h"},
    }
    assert path.stat().st_mode & 0o777 == 0o640
    monkeypatch.setattr(credentials.tempfile, "tempdir", str(tmp_path))
    saved = credentials.save_credentials(credentials.CreatedApp(1, "", "", "key", None), tmp_path / "removed")
    assert saved["private_key_file"].read_text() == "key"
