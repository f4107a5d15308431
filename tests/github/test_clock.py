"""Reports and tokens survive a change of the wall clock."""

import time

from support.box import until
from support.clocks import settable_clock

from stoker.github.app import InstallationToken


def test_a_report_postponed_under_a_clock_that_was_ahead_is_sent(box, site):
    box.steps("- run: 'true'")
    box.commit()
    set_clock = settable_clock(box)
    with site.served("token") as server:
        site.is_down = True
        set_clock(86_400)
        server.wait(*site.push())
        until(lambda: any(report.problem for report in site.unsent()), "a report to be postponed")
        set_clock(0)
        site.is_down = False
        until(lambda: not site.unsent(), "the reports to be sent")


def test_a_token_needs_renewal_when_either_clock_says_so(monkeypatch):
    wall, steady = time.time(), time.monotonic()
    token = InstallationToken("ghs_x", 1, wall + 3000, steady + 3000)
    for wall_passed, steady_passed, needs_renewal in [(10, 10, False), (-7200, 3600, True), (3600, 10, True)]:
        with monkeypatch.context() as clocks:
            clocks.setattr(time, "time", lambda passed=wall_passed: wall + passed)
            clocks.setattr(time, "monotonic", lambda passed=steady_passed: steady + passed)
            assert token.needs_renewal == needs_renewal
