"""Secrets are masked in a job's output and in the store, however the output is split."""

import base64

from hypothesis import given
from hypothesis import strategies as st

from stoker.masking.masker import Masker
from stoker.worker.output import line_reader
from stoker.worker.output.line_reader import LineReader
from stoker.worker.output.step_log import StepLog

SECRET = 'p@ss "w0rd"/&<tail-of-it>'


def test_no_form_of_a_secret_is_shown_or_stored(box):
    box.jobs("""
        a:
          outputs: {leak: '${{ steps.s.outputs.leak }}', fine: ok}
          env: {S: '${{ secrets.S }}'}
          steps:
            - id: s
              name: Uses ${{ secrets.S }}
              run: |
                echo "$S"; printf %s "${S:0:9}"; sleep 0.2; echo "${S:9}"
                printf 'user:%s' "$S" | base64
                python3 -c 'import json, os; print(json.dumps(os.environ["S"]))'
                python3 -c 'import os, urllib.parse as u; print(u.quote(os.environ["S"], ""))'
                echo "::warning title=$S::$S"; echo "$S" >> $GITHUB_STEP_SUMMARY; echo "leak=$S" >> $GITHUB_OUTPUT
                late=later-w0rd; echo "::add-mask::$late"; echo $late
        b:
          needs: a
          steps: [{run: 'mark "[${{ needs.a.outputs.leak }}]" ${{ needs.a.outputs.fine }}'}]
    """)
    shown = box.run("--secret", f"S={SECRET}").text + box.stoker("show", "--json").text + box.stoker("logs").text
    stored = b"".join(path.read_bytes() for path in box.store.rglob("*") if path.is_file())
    assert box.marks == ["[] ok"]
    assert "w0rd" not in shown
    assert base64.b64encode(f"user:{SECRET}".encode())[12:32].decode() not in shown
    assert b"tail-of-it" not in stored


@given(
    secret=st.text("abc123", min_size=4, max_size=30),
    around=st.lists(st.text("xyz \n", max_size=20), min_size=2, max_size=5),
    sizes=st.lists(st.integers(1, 9), min_size=1),
)
def test_secret_split_across_chunks_is_masked(secret, around, sizes):
    events = []
    reader = LineReader(StepLog(1, Masker([secret]), events.append), lambda _: False)
    data = secret.join(around).encode()
    while data:
        sizes.append(size := sizes.pop(0))
        reader.feed(data[:size])
        data = data[size:]
    reader.flush()
    shown = b"".join(event.lines for event in events)
    assert b"***" in shown
    assert not set(shown) & set(b"abc123")


def test_an_endless_line_is_not_cut_inside_a_secret():
    events = []
    reader = LineReader(StepLog(1, Masker(["hush-hush"]), events.append), lambda _: False)
    reader.feed(b"x" * (line_reader.MAX_LINE - 4) + b"hush-hush" + b"x" * 100)
    reader.flush()
    assert len(events) == 2
    assert b"".join(event.lines for event in events).translate(None, b"x\n") == b"***"
