"""SIGHUP reloads the configuration, and a bad file changes nothing."""

import signal

from support.box import until
from support.server import Server


def hang_up(server, words, count=1):
    server.started.process.send_signal(signal.SIGHUP)
    until(lambda: server.started.text().count(words) == count, words)


def test_a_reload_applies_to_waiting_jobs_and_spares_running_ones_and_a_bad_file_changes_nothing(box):
    job = "strategy: {matrix: {n: [1, 2]}}"
    box.steps("- run: mark ${{ matrix.n }} $FLAVOUR $(grep SigBlk /proc/$PPID/status); await end", job)
    with Server(box, 'env = {FLAVOUR = "old"}', server="jobs = 1") as server:
        (run,) = server.push()
        until(lambda: box.marks)
        good = server.file.read_text().replace("jobs = 1", "jobs = 2").replace('"old"', '"new"')

        server.file.write_text(good + "\n[runners")
        hang_up(server, "invalid TOML")
        # This mistake shows only when the service starts with it.
        server.file.write_text(good + f'\n[github]\napp_id = 1\nprivate_key_file = "{box.top}/missing.pem"')
        hang_up(server, "the previous one stays", 2)
        assert server.stoker("fleet", "--json").json["queue"][0]["name"] == "a (2)"

        server.file.write_text(good)
        hang_up(server, "reloading the configuration", 2)
        until(lambda: len(box.marks) == 2, "the second job to get the new slot")
        box.mark("end")
        finished = server.wait(run)
        assert (finished["conclusion"], finished["retried"]) == ("success", [])
        assert server.wait(*server.push())["conclusion"] == "success"  # so the webhook's secret has been kept
        assert "received SIGTERM: stopping" in server.stop().err
    first, second = (mark.split() for mark in box.marks[:2])
    assert (first[:2], second[:2], first[2:]) == (["1", "old"], ["2", "new"], second[2:])
