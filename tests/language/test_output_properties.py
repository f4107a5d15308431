"""A step's output gives the same log however it is cut into chunks, and never shows a secret."""

from itertools import pairwise
from unittest.mock import patch

from hypothesis import given
from hypothesis import strategies as st
from support.seeded import seeded

from stoker.masking.masker import Masker
from stoker.protocol.events import Log
from stoker.worker.output import line_reader
from stoker.worker.output.commands import CommandProcessor, StepEffects
from stoker.worker.output.line_reader import LineReader
from stoker.worker.output.step_log import StepLog

SECRETS = st.lists(st.text("xyé", min_size=2, max_size=5), min_size=1, max_size=3)
CUTS = st.lists(st.integers(0, 300), max_size=40)


def log_of(data, secrets, cuts=()):
    events = []
    log = StepLog(1, Masker(secrets), events.append)
    reader = LineReader(log, CommandProcessor(log, StepEffects(), False, {}).handle)
    for start, end in pairwise(sorted({0, len(data), *(cut % (len(data) + 1) for cut in cuts)})):
        reader.feed(data[start:end])
    reader.flush()
    return b"".join(event.lines for event in events if isinstance(event, Log))


def draw_output(draw, secrets, *others):
    return "".join(draw(st.lists(st.sampled_from([*secrets, "x", "y", "-", "€", *others]), max_size=60))).encode()


@seeded(150)
@given(SECRETS, CUTS, st.data())
def test_the_log_does_not_depend_on_chunk_boundaries(secrets, cuts, data):
    text = draw_output(data.draw, secrets, "\n", "\r\n", "\r", "\n::warning::", "\n::add-mask::-€\n")
    log = log_of(text, secrets, cuts)
    assert log == log_of(text, secrets) == log_of(text, secrets, range(len(text)))
    assert not any(secret.encode() in log for secret in secrets)


@seeded(150)
@given(SECRETS, CUTS, st.data())
def test_a_line_that_is_split_shows_no_part_of_a_secret(secrets, cuts, data):
    text = draw_output(data.draw, secrets)
    whole = log_of(text, secrets)
    with patch.object(line_reader, "MAX_LINE", 16):
        split = log_of(text, secrets, cuts)
    assert split.decode().replace("\n", "").replace("*", "") == whole.decode().strip().replace("*", "")
