"""Report collection is outside a job's time limit, but cannot hold its GPUs for an engine that does not answer."""

import signal

import pytest
from support.box import alive, until

REPORT = """echo '<testsuite><testcase classname="a" name="b"/></testsuite>' > junit.xml"""
SLOW_READER = """
import pathlib, time
from stoker.reports import readers

read = readers.read

def read_slowly(*args, **options):
    time.sleep(12)
    pathlib.Path(__file__).with_name("delayed").touch()
    return read(*args, **options)

readers.read = read_slowly
"""


def test_a_report_that_takes_until_after_the_limit_and_its_grace_period_is_kept(box):
    box.write("stoker.toml", '[runners."ubuntu-*"]\ncancel_grace = 0.5')
    box.write("planted/sitecustomize.py", SLOW_READER, box.top)
    box.steps(f"- run: {REPORT}", "timeout-minutes: 0.08")
    run = box.run(env=box.env | {"PYTHONPATH": str(box.top / "planted")})
    assert "Reports: junit.xml" in run.text
    assert (box.top / "planted/delayed").exists()


@pytest.mark.parametrize(("last", "conclusion"), [("sleep 300", "cancelled"), ("exit 0", "success")])
def test_a_stopped_engine_is_not_awaited_past_the_limit(box, last, conclusion):
    box.steps(
        f"""
        - uses: actions/checkout@v4
        - run: {REPORT}; setsid sleep 300 > /dev/null 2>&1 & remember $!; mark ready; await stopped; {last}
        """,
        "timeout-minutes: 0.15",
    )
    run = box.start("run", "--json")
    box.marked("ready")
    run.process.send_signal(signal.SIGSTOP)
    box.mark("stopped")
    until(lambda: not any(map(alive, box.remembered)), "the job to end")
    run.process.send_signal(signal.SIGCONT)
    result = run.finish(None)
    assert result.jobs == {"a": conclusion}
    assert "reports could not be collected" in result.text
