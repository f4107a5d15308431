"""Alerts reach a webhook once, with a link to the evidence, and its URL stays secret."""

import pytest
from support.box import until
from support.hosts import amd_host
from support.server import Server

ALERTS = '[[alerts]]\nurl_env = "HOOK"\nqueue_minutes = 0.001'


def test_each_alert_is_sent_once_across_an_outage_of_the_receiver_and_a_crash(box, receiver):
    amd_host(box.host, 1)
    box.steps("- run: mark hook=$HOOK; exit 1", "name: <!channel> @here\nruns-on: gpu-1", head="name: CI\non: push")
    server = Server(box, ALERTS, server='inherit = ["*"]')
    server.env["HOOK"] = receiver.url
    receiver.refusals += [503, 429]
    box.stoker("quarantine", "add", "renderD128", "--reason", "its fan rattles")
    with server:
        (run,) = server.push()
        until(lambda: len(receiver.alerts) == 2, "alerts of the quarantine and of the queue")
        until(lambda: server.stoker("outbox", "--json").json["alerts"] == [])
        server.kill()
        server.start()
        receiver.refusals.append(404)
        server.stoker("fleet", "release", "local")
        server.wait(run)
        (refused,) = until(lambda: [one for one in server.stoker("outbox", "--json").json["alerts"] if one["problem"]])
        assert (refused["state"], refused["problem"]) == ("refused", "it answered 404")
        server.stoker("outbox", "--retry")
        until(lambda: len(receiver.alerts) == 3, "the alert of the failure")

        box.git("checkout", "-q", "-b", "topic")
        assert server.wait(*server.push())["conclusion"] == "failure"
        assert server.stoker("outbox", "--json").json["alerts"] == []
        assert all(server.http.get(alert["url"]).status_code == 200 for alert in receiver.alerts)
        assert "a-secret-path" not in server.stop().text
    quarantine, queue, failure = receiver.alerts
    assert (quarantine["event"], quarantine["gpus"]) == ("quarantine", ["renderD128"])
    assert queue["event"] == "queue" and "of acme/kernels has waited" in queue["message"]
    assert (failure["event"], failure["url"]) == ("default-branch-failure", f"{server.url}/runs/{run}")
    assert (
        failure["jobs"] == ["<!channel> @here"]
        and "<!channel>" not in failure["text"]
        and "@here" not in failure["text"]
    )
    assert box.marks == ["hook="] * 2


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ('[[alerts]]\nurl_env = "UNSET"', "$UNSET, which is unset or empty"),
        ('[[alerts]]\nurl_env = "HOME"', "$HOME, which does not hold an http or https URL"),
        ('[[alerts]]\nurl_env = "https://chat.example/a-secret-path"', "must name the variable"),
        ('[[alerts]]\nurl_env = "HOOK"\non = ["quarantined"]', "did you mean 'quarantine'?"),
        ('[alerts]\nurl_env = "HOOK"', "write each as [[alerts]]"),
    ],
)
def test_a_wrong_table_is_named(box, table, words):
    errors = box.stoker("serve", "--config", box.write("server.toml", table, box.top), status=2).err
    assert words in errors and "a-secret-path" not in errors
