"""How summaries, numbers and logs are shown. No service runs here."""

import re

import pytest

from stoker.masking.masker import Masker
from stoker.protocol.events import Annotation, Log
from stoker.server.web.views import logs, summaries
from stoker.server.web.views.charts import VerticalScale
from stoker.server.web.views.links import source_address
from stoker.store.history.log_search import index_lines
from stoker.store.history.logs import LogStore
from stoker.store.history.records import JobRecord
from stoker.wording import format_number
from stoker.worker.output.line_reader import LineReader
from stoker.worker.output.step_log import StepLog

JOB = JobRecord(run=1, attempt=1, key="a", path="a", name="a")


@pytest.mark.parametrize(
    ("markdown", "html"),
    [
        ("- [x] built\n- [ ] sent", r'disabled checked> ?built.*<input type="checkbox" disabled> ?sent'),
        ("> [!WARNING]\n> Slow", r'<div class="markdown-alert markdown-alert-warning">.*Warning</p>.*Slow'),
        (":rocket::+1: :nonesuch: `:x:` std::thread::id", "🚀👍 :nonesuch: <code>:x:</code> std::thread::id"),
        ("See www.example.org/a_(b), setup.py", r'<a href="http://www.example.org/a_\(b\)" [^>]*>[^<]*</a>, setup.py'),
        ('<input type="checkbox" name="key" onclick="a()">', '^<input type="checkbox" disabled>$'),
        ('<input type="password">', "^&lt;input"),
        ('<div class="floating markdown-alert" id="follow" style="top:0">', '^<div class="markdown-alert"></div>$'),
        ("<javascript:alert(1)> [a](data:text/html,x)", "^(?!.*href)"),
    ],
)
def test_a_summary_is_githubs_markdown_and_nothing_more(markdown, html):
    assert re.search(html, summaries.to_html(markdown)[0], re.S)


def test_numbers_have_no_exponent():
    values = (1234.5, 999.7, 0.000012345, 0, -2.5, 4e10)
    assert [format_number(value, 3) for value in values] == "1,234 1,000 0.0000123 0 -2.5 40,000,000,000".split()
    assert [tick.label for tick in VerticalScale(0, 1234).ticks(" W")] == ["0 W", "500 W", "1,000 W", "1,500 W"]
    assert [tick.label for tick in VerticalScale(1.2e9, 1.4e9).ticks()] == ["1.2G", "1.25G", "1.3G", "1.35G", "1.4G"]


def test_an_annotation_links_only_to_a_file_of_the_commit():
    files = ("a b/c#.cu", "../x", "/usr/include/x.h")
    assert [source_address("https://host/blob/1", file, 3) for file in files] == [
        "https://host/blob/1/a%20b/c%23.cu#L3",
        "",
        "",
    ]


@pytest.fixture
def step(tmp_path):
    """A step's log, which is stored as the engine stores it. Its annotations are kept in `annotations`."""

    def store(event):
        if isinstance(event, Log):
            log.files.append(JOB, event.step, event.lines)
        else:
            log.annotations.append(event)

    log = StepLog(1, Masker(["a-secret-of-20-bytes"]), store)
    log.files, log.annotations = LogStore(tmp_path), []
    log.index = lambda: index_lines(log.files.path(JOB, 1))
    return log


@pytest.mark.parametrize("chunk", [1, 1000])
@pytest.mark.parametrize(
    ("printed", "shown"),
    [
        (b"\r10%\r50%\r100%\ndone\n", [b"100%", b"done"]),
        (b"10%\r100%\r", [b"100%"]),
        (b"one\r\ntwo\r\r\n\r\n", [b"one", b"two", b""]),
        (b"outer\n\rinner 1\x1b[A\n\rinner 2\x1b[A\n\rend\n", [b"outer", b"end"]),
        (b"1 a-secret-of-20-bytes\r2 a-secret-of-20-bytes\r", [b"2 ***"]),
    ],
)
def test_a_progress_bar_is_one_line(step, printed, shown, chunk):
    reader = LineReader(step, lambda _: False)
    for start in range(0, len(printed), chunk):
        reader.feed(printed[start : start + chunk])
    reader.flush()
    assert step.index().read(1, 10) == step.files.tail(JOB, 1, 10).splitlines() == shown
    assert step.files.count_lines(JOB, 1) == len(shown) and b"secret" not in b"".join(step.files.read(JOB, 1))


def test_each_annotation_finds_its_own_line(step):
    LineReader(step, lambda _: False).feed(b"quoted ##[error]same\n50%\r6")
    assert step.index().progress == b"50%"
    step.annotate("error", "same")
    step.say("##[error]a line that is no annotation")
    step.annotate("warning", "two\r\nlines")
    step.annotate("error", "same")
    step.annotate("warning", "said on an earlier line", shown="a.cu:3: here")
    made = [*step.annotations, Annotation(1, "notice", "not in the log")]
    found = [logs.line_of_annotation(step.index(), one, made[:index]) for index, one in enumerate(made)]
    assert found == [2, 4, 6, 7, None] and step.index().progress == b""
