"""SIGHUP reloads the configuration, and a bad file changes nothing."""

import asyncio
import signal
import socket

from starlette.responses import Response
from support.box import until
from support.server import Server

from stoker.server.web.http_thread import HttpThread


def hang_up(server, words, count=1):
    server.started.process.send_signal(signal.SIGHUP)
    until(lambda: server.started.text().count(words) == count, words)


def test_a_reload_applies_to_waiting_jobs_and_spares_running_ones_and_a_bad_file_changes_nothing(box, receiver):
    job = "strategy: {matrix: {n: [1, 2]}}"
    box.steps("- run: mark ${{ matrix.n }} $FLAVOUR $HOOK $(grep SigBlk /proc/$PPID/status); await end", job)
    alerts = '[[alerts]]\nurl_env = "HOOK"'
    server = Server(box, f'env = {{FLAVOUR = "old"}}\n{alerts}', server='jobs = 1\ninherit = ["*"]')
    server.env["HOOK"] = receiver.url  # no job may see it, even once its table is gone
    with server:
        (run,) = server.push()
        until(lambda: box.marks)
        good = server.file.read_text().replace("jobs = 1", "jobs = 2").replace('"old"', '"new"').replace(alerts, "")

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


def test_a_connection_that_is_open_at_a_reload_gets_a_last_answer_and_a_new_one_is_left_waiting():
    async def main(listener):
        http = HttpThread(Response("ok"), listener.dup())
        http.start()
        reader, writer = await asyncio.open_connection(*listener.getsockname())

        async def ask():
            writer.write(b"GET / HTTP/1.1\r\nHost: stoker\r\n\r\n")
            return await reader.readuntil(b"\r\n\r\nok")

        assert b"close" not in await ask()
        await http.hand_over()
        with socket.create_connection(listener.getsockname()):
            assert b"connection: close" in (await ask()).lower()
            http.stop()
            await http.wait()
            listener.accept()[0].close()
        writer.close()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        asyncio.run(main(listener))
