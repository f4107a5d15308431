"""How a leg that `skip = true` leaves out is reported to GitHub."""

import pytest


@pytest.mark.parametrize(("login", "reported"), [("app", {"CI / mac (push)": "skipped"}), ("token", {})])
def test_a_leg_that_is_left_out_is_not_reported_as_passed(box, site, login, reported):
    jobs = "mac:\n  runs-on: macos-14\n  steps: [run: x]\nlast:\n  needs: mac\n  steps: [run: 'true']"
    box.jobs(jobs, "name: CI\non: push")
    box.commit()
    with site.served(login, config='[runners."macos-*"]\nskip = true', private=True):
        site.push()
        site.settle()
    assert site.results(site.head) == reported | {"CI / last (push)": "success"}
