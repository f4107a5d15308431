"""A job's log is capped, without changing the job's result unless it prints without end."""

import pytest


@pytest.fixture(autouse=True)
def one_mebibyte(box):
    box.write("stoker.toml", '[runners."ubuntu-*"]\nmax_log_mib = 1')


def test_past_the_limit_the_end_of_each_step_is_kept_and_commands_still_work(box):
    box.steps("""
        - run: seq -f 'line %.0f' 500000; p=hid; echo "::add-mask::${p}den-value"; echo the reason
        - run: p=hid; echo "second ${p}den-value"
    """)
    assert box.run().jobs == {"a": "success"}
    log = box.stoker("logs").out
    assert sum(path.stat().st_size for path in box.store.glob("logs/*/*")) < 1.2 * 2**20
    assert all(text in log for text in ("line 1\n", "limit of 1 MiB", "line 500000\n", "the reason", "second ***"))
    assert "line 300000\n" not in log


def test_a_job_that_prints_without_end_fails_and_is_not_retried(box):
    box.steps("- run: mark try; remember $$; yes the same line")
    (job,) = box.run(status=1).json["runs"][0]["jobs"]
    assert "printed more than 16 MiB" in job["reason"]
    assert (box.marks, box.leftovers()) == (["try"], [])
