"""Shifts the wall clock of a box's commands, and of nothing else on the machine."""

import os

_SHIFTED = """
import os, pathlib, time
real, offset = time.time, pathlib.Path(os.environ["CLOCK_OFFSET"])
time.time = lambda: real() + float(offset.read_text())
"""


def settable_clock(box):
    """Return a function that shifts `time.time` by some seconds, in commands that the box starts from now on."""

    def set_clock(seconds):
        box.write("offset.new", str(seconds), box.top).rename(box.top / "offset")

    folder = box.write("clock/sitecustomize.py", _SHIFTED, box.top).parent
    box.env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), box.env.get("PYTHONPATH")]))
    box.env["CLOCK_OFFSET"] = str(box.top / "offset")
    set_clock(0)
    return set_clock
