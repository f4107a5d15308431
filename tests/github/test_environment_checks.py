"""A job that waits for approval to use its environment, as GitHub shows it."""

from support.box import until

NAME = "CI / a (push)"


def test_any_writer_but_the_pusher_can_approve_with_the_checks_button(box, site):
    box.steps("- run: mark published", "environment: pypi", head="name: CI\non: push")
    box.commit()
    site.roles["reviewer"] = "write"
    with site.served():
        site.push(by="colleague")
        until(lambda: site.results(site.head) == {NAME: "action_required"}, "the check to ask for approval")
        check = site.checks(site.head)[NAME]
        assert "pypi" in check["output"]["summary"]
        for login, refusal in (("stranger", "may not write"), ("colleague", "only an admin")):
            site.press(check, "Approve", login)
            until(lambda: refusal in check["output"]["summary"], "the refusal")  # noqa: B023
        assert box.marks == []
        site.press(check, "Approve", "reviewer")
        (run,) = site.settle()
    assert (run["jobs"][0]["approved_by"], site.results(site.head)) == ("reviewer", {NAME: "success"})
    assert [check["status"] for check in site.check_runs] == ["completed"] * 2
