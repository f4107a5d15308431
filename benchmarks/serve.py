"""How quickly `stoker serve` answers, each time beside a peer in the same run.

    python benchmarks/serve.py webhooks   100 pushes a second for a minute, beside a bare server that syncs each body
    python benchmarks/serve.py start      from a webhook to the first step, beside `stoker run` of the same workflow
    python benchmarks/serve.py pages      each page with 100,000 stored jobs, beside the same page with 100
    python benchmarks/serve.py log        a million-line log in Chromium, beside a log of one line
    python benchmarks/serve.py followers  the service's CPU time while 200 pages follow a live log, beside release 0.1.0

It drives the real command through the tests' sandbox. The status is 1 if a target is missed.
"""

import argparse
import asyncio
import json
import operator
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from msgspec.structs import replace
from support.box import Box, until
from support.hosts import amd_host
from support.release import unpack_release
from support.server import RUNNERS, Server, free_port, signature

from stoker.store.results.observations import source_for_job
from stoker.store.service.events import EventLog

BARE = """
import asyncio, os, sys, uvicorn
file = open(sys.argv[2], "ab", buffering=0)
async def app(scope, receive, send):
    file.write((await receive())["body"])
    await asyncio.to_thread(os.fsync, file.fileno())
    await send({"type": "http.response.start", "status": 202, "headers": [(b"content-length", b"0")]})
    await send({"type": "http.response.body"})
uvicorn.run(app, port=int(sys.argv[1]), lifespan="off", log_level="error")
"""


@contextmanager
def sandbox():
    with tempfile.TemporaryDirectory() as top:
        box = Box(Path(top))
        try:
            yield box
        finally:
            box.close()


def print_row(name, ours, peer, target):
    print(f"| {name} | {ours * 1000:,.0f} ms | {peer * 1000:,.0f} ms | {ours / peer:.1f} | {target * 1000:,.0f} ms |")
    return ours < target


async def flood(port, body, count, rate):
    """Send webhooks, each on a new connection, and return the percentiles of their latencies.

    Each is timed from when it was due, so that a stall cannot hide by delaying the sender.
    """
    head = f"POST /webhooks/github HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\nConnection: close\r\n"
    head += f"X-GitHub-Event: push\r\nX-Hub-Signature-256: {signature(body)}\r\n"

    async def send(number, due):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(f"{head}X-GitHub-Delivery: {number}\r\n\r\n".encode() + body)
        assert b" 202 " in await reader.readline()
        writer.close()
        return time.perf_counter() - due

    began, tasks = time.perf_counter(), []
    for number in range(count):
        due = began + number / rate
        await asyncio.sleep(due - time.perf_counter())
        tasks.append(asyncio.create_task(send(number, due)))
    return statistics.quantiles(await asyncio.gather(*tasks), n=100)


def webhooks(args):
    """Each push starts a run. One of those at a time has a job going, and supersedes those that wait."""
    count = 100 * args.seconds
    with sandbox() as box:
        box.steps("- uses: actions/checkout@v4\n- run: seq 1000; sleep 1", head="on: push\nconcurrency: one")
        box.commit()
        with Server(box) as server:
            payload = server.push_payload() | {"repository": server.repository()}
            body = json.dumps(payload | {"padding": {f"url_{n}": "x" * 60 for n in range(100)}}).encode()
            ours = asyncio.run(flood(server.port, body, count, 100))
            ended = time.perf_counter()
            with server.store() as store:
                while EventLog(store.database).waiting():
                    time.sleep(0.5)
                assert len(store.runs.latest(None, count + 1)) == count
            print(f"All {count:,} runs existed {time.perf_counter() - ended:.0f} s after the last webhook.")
        port = free_port()
        with subprocess.Popen([sys.executable, "-c", BARE, str(port), box.top / "bodies"]) as bare:
            time.sleep(2)
            theirs = asyncio.run(flood(port, body, count, 100))
            bare.terminate()
    print_row("Acknowledging a webhook, median", ours[49], theirs[49], 0.1)
    return print_row("Acknowledging a webhook, p99", ours[98], theirs[98], 0.1)


def start(args):
    def delay(act):
        box.clear_marks()
        began = time.time()
        act()
        return float(until(lambda: box.marks)[0]) - began

    with sandbox() as box:
        box.steps("- run: mark $(date +%s.%N)")
        box.commit()
        ours, theirs = [], []
        with Server(box) as server:
            for _ in range(args.rounds):
                payload = server.push_payload()
                ours.append(delay(lambda payload=payload: server.deliver("push", payload)))
                server.settle()
                theirs.append(delay(box.run))
    print_row("From a webhook to the first step, median", statistics.median(ours), statistics.median(theirs), 1)
    return print_row("From a webhook to the first step, slowest", max(ours), max(theirs), 1)


def copy_run_many_times(server, run_id, jobs):
    """Copy a real run, with its jobs, steps and results, as if it had run on 16 machines over 80 days."""
    with server.store() as store, store.database.transaction():
        run, request, originals = store.runs.get(run_id), store.runs.request(run_id), store.runs.jobs(run_id)
        steps = {job.id: store.runs.steps(job.id) for job in originals}
        observations = {job.id: store.observations.find(run.project, source_for_job(job.id)) for job in originals}
        copies = jobs // len(originals)
        for number in range(copies):
            sha, then = f"{number + 1:040x}"[::-1], time.time() - 80 * 86_400 * (1 - number / copies)
            copy = replace(run, id=0, sha=sha)
            store.runs.create(copy, request)
            for old in originals:
                job = replace(old, id=0, run=copy.id, machine=f"rig-{(number + old.id) % 16}", finished_at=then + 60)
                store.runs.save_job(job)
                for step in steps[old.id]:
                    store.runs.save_step(replace(step, job=job.id))
                fields = {"source": source_for_job(job.id), "run": str(copy.id), "commit": sha, "commit_time": then}
                store.observations.save(replace(observations[old.id], id=0, time=then, machine=job.machine, **fields))


def page_times(jobs, rounds):
    """Return the slowest load of each page, including the first. A page is reloaded until its verdicts have arrived."""
    with sandbox() as box:
        amd_host(box.host, 2)
        job = f"runs-on: gpu\nstrategy: {{fail-fast: false, matrix: {{n: {list(range(10))}}}}}"
        box.steps("- run: seq 200\n- run: '[ ${{ matrix.n }} != 9 ]'", job=job)
        box.commit()
        with Server(box, runners=f"{RUNNERS}[runners.gpu]\ngpus = 1") as server:
            first = server.wait(*server.push())["id"]
            server.stop()
            copy_run_many_times(server, first, jobs)
            run = server.start().wait(*server.push())
            job = f"/jobs/{run['jobs'][-1]['job_id']}"
            paths = {
                "Runs": "/",
                "Runs, a search that finds nothing": "/?search=nothing",
                "A run": f"/runs/{run['id']}",
                "A job": job,
                "A job's GPUs": f"{job}/gpus",
                "Fleet": "/fleet",
                "Tests": "/tests",
                "Benchmarks": "/benchmarks",
                "Events": "/events",
                "API, 30 runs": "/api/v1/runs",
            }
            times = {}
            for name, path in paths.items():
                taken, began, is_pending = [], time.perf_counter(), True
                while len(taken) < rounds or is_pending:
                    reply = server.http.get(path).raise_for_status()
                    is_pending = 'data-live="1000"' in reply.text
                    taken.append(reply.elapsed.total_seconds())
                    time.sleep(0.02)
                times[name] = max(taken)
                if len(taken) > rounds:
                    print(f"{name}, with {jobs:,} jobs, was complete after {time.perf_counter() - began:.1f} s.")
    return times


def pages(args):
    few, many = page_times(100, args.rounds), page_times(args.jobs, args.rounds)
    targets_met = [print_row(name, many[name], few[name], 0.2) for name in many]
    return all(targets_met)


def log(args):
    """Time a log page until its last line is on screen. The first load counts, which has to index the log."""
    from playwright.sync_api import sync_playwright

    with sandbox() as box, sync_playwright() as playwright:
        job = "strategy: {matrix: {lines: [1, 1, 1000000]}}"
        box.steps("- run: seq -f 'line %.0f of a long and ordinary log' ${{ matrix.lines }}", job=job)
        box.commit()
        program = shutil.which("chromium") or shutil.which("chromium-headless-shell")
        page = playwright.chromium.launch(executable_path=program).new_page()
        with Server(box) as server:
            taken = []
            for job in server.wait(*server.push())["jobs"]:  # the first warms the browser up
                began = time.perf_counter()
                page.goto(f"{server.url}/jobs/{job['job_id']}")
                page.get_by_text(f"line {job['matrix']['lines']} of").wait_for()
                taken.append(time.perf_counter() - began)
    return print_row("Opening a million-line log", taken[2], taken[1], 2)


CHATTY = """
import itertools, time
for step in itertools.count():
    print(f"step {step} \\x1b[32mloss\\x1b[0m {1 / (step + 1):.6f} lr 3e-4 tokens/s 41213 grad_norm 0.83", flush=True)
    time.sleep(0.005)
"""


async def follow(port, job, headers, start_after, lags):
    """Make the requests of an open log page, on one connection. Note how long each update takes."""
    await asyncio.sleep(start_after)
    reader, writer = await asyncio.open_connection("127.0.0.1", port)

    async def get(path, more=""):
        writer.write(f"GET {path} HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\n{headers}{more}\r\n".encode())
        head = await reader.readuntil(b"\r\n\r\n")
        assert head.startswith(b"HTTP/1.1 200"), head
        return await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))

    def line_count(page):
        return int(re.search(rb'data-step="2" data-count="(\d+)"', page)[1])

    try:
        shown = line_count(await get(f"/jobs/{job}"))
        while True:
            await asyncio.sleep(1)
            began = time.perf_counter()
            last = line_count(await get(f"/jobs/{job}", "Stoker-Refresh: 1\r\n"))
            if last > shown:
                assert b'id="L2-%d"' % last in await get(f"/jobs/{job}/lines?step=2&first={shown + 1}&last={last}")
            shown = last
            lags.append(time.perf_counter() - began)
    finally:
        writer.close()


async def measure_followers(server, job, headers, seconds):
    """Return the service's share of a core, the updates in a second, and the median time of one."""

    def cpu_seconds():
        fields = Path(f"/proc/{server.started.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    lags = []
    async with asyncio.TaskGroup() as group:
        tasks = [
            group.create_task(follow(server.port, job, own, 5 * number / len(headers), lags))
            for number, own in enumerate(headers)
        ]
        for _ in range(30):  # until the pages have loaded and updated a few times, or for half a minute
            await asyncio.sleep(1)
            if len(lags) > 8 * len(headers):
                break
        lags.clear()
        before = cpu_seconds()
        await asyncio.sleep(seconds)
        share = (cpu_seconds() - before) / seconds
        for task in tasks:
            task.cancel()
    return share, len(lags) / seconds, statistics.median(lags or [seconds])


def follower_shares(name, call, seconds):
    """Print the cost of a job that prints almost 200 lines a second, with each kind of follower."""
    with sandbox() as box:
        box.write("train.py", CHATTY)
        box.steps("- uses: actions/checkout@v4\n- run: python3 train.py")
        box.commit()
        server = Server(box)
        call(server.start)
        try:
            token = call(server.stoker, "token", "create", "reader").out.split()[0]
            server.deliver("push", server.push_payload())
            until(lambda: "loss" in server.http.get("/jobs/1").text, "the job's first lines")

            def sign_in():
                cookie = server.http.post("/sign-in", data={"token": token}).headers["set-cookie"]
                return f"Cookie: {cookie.partition(';')[0]}\r\n"

            cases = {
                "1 signed in": [sign_in()],
                "200 signed in": [sign_in() for _ in range(200)],
                "200 of the service's own user": [""] * 200,
            }
            shares = []
            for case, headers in cases.items():
                share, rate, lag = asyncio.run(measure_followers(server, 1, headers, seconds))
                print(f"| {name} | {case} | {share:.0%} | {rate:.0f} | {lag * 1000:,.0f} ms |", flush=True)
                shares.append(share)
            return shares
        finally:
            call(server.stoker, "cancel", "1", "--force")
            until(lambda: server.http.get("/api/v1/runs/1").json()["status"] == "completed", "the job to end")
            server.kill()


def followers(args):
    """A follower asks for the page a second after its last update, and then for the new lines, as `log.js` does."""
    print(
        "| Program | Followers | Share of a core | Updates a second | Median time of an update |\n|---|---|---|---|---|"
    )
    shares = follower_shares("Stoker", operator.call, args.seconds)
    with tempfile.TemporaryDirectory() as folder:
        follower_shares("Release 0.1.0", unpack_release(Path(folder)).call, args.seconds)
    return max(shares) < 1


def main():
    cases = {case.__name__: case for case in (webhooks, start, pages, log, followers)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=cases)
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--jobs", type=int, default=100_000)
    args = parser.parse_args()
    if args.what != "followers":
        print("| What | Stoker | Peer | Ratio | Target |\n|---|---|---|---|---|")
    sys.exit(0 if cases[args.what](args) else "a target was missed")


if __name__ == "__main__":
    main()
