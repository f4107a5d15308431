"""The service finds events whose webhooks did not arrive, by polling or from the App's list of deliveries."""

from support.box import until

HEAD = "on: {push: {branches: [main]}, pull_request: {types: [opened, synchronize, labeled]}}"
MARK_EVENT = "- run: mark $GITHUB_EVENT_NAME ${{ github.event.action }} ${{ github.event.label.name }} $GITHUB_ACTOR"


def test_polling_finds_pushes_pull_requests_and_labels_once(box, site):
    box.steps(MARK_EVENT, head=HEAD)
    box.commit()
    with site.served("token", private=True, webhooks=False, repo="poll = 0.2") as server:
        until(lambda: len(site.asked("GET .*/pulls$")) > 1, "the first poll")
        site.propose(1)
        box.marked("pull_request opened colleague")
        site.propose(1, {"more": "x"}, by="acme")
        box.marked("pull_request synchronize acme")
        site.settle()
        server.kill()
        site.label(1, "gpu-test", "acme")
        site.push()
        server.start()
        box.marked("pull_request labeled gpu-test acme")
        box.marked("push stoker[bot]")
        until(lambda: site.asked("GET .*/pulls$")[-1].status == 304, "a poll that costs no quota")
        assert len(site.settle()) == 4
    assert set(site.results(site.tip(1)).values()) == {"success"}


def test_an_app_fetches_the_webhooks_that_failed_while_it_was_down(box, site):
    box.steps(MARK_EVENT, head=HEAD)
    box.commit()
    with site.served() as server:
        until(lambda: site.asked("/app/hook/deliveries"), "the first check for missed webhooks")
        site.push()
        site.settle()
        server.stop()
        site.page_size = 1
        site.push(by="colleague")
        site.propose(1)
        server.start()
        until(lambda: len(box.marks) == 3, "both events")
        assert len(site.settle()) == 3
    assert sorted(box.marks) == ["pull_request opened colleague", "push acme", "push colleague"]


def test_a_missed_push_is_not_run_after_a_later_one_to_its_branch(box, site):
    box.steps(MARK_EVENT, head=HEAD)
    box.commit()
    with site.served() as server:
        until(lambda: site.asked("/app/hook/deliveries"), "the first check for missed webhooks")
        site.push()
        site.settle()
        server.stop()
        site.push(by="colleague")
        site.is_down = True
        server.start()
        site.push()
        server.settle()
        server.stop()
        site.is_down = False
        server.start()
        (missed,) = (
            about["guid"] for about, _ in site.deliveries if about["event"] == "push" and about["status"] != "OK"
        )
        until(lambda: any(event.delivery == missed for event in server.events()), "the missed push")
        (outcome,) = server.outcomes(missed)
    assert "a later change" in outcome.reason
    assert box.marks == ["push acme"] * 2
