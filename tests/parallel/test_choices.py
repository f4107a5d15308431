"""What `stoker parallel` decides without running anything: commands, the schedule, and each GPU's variables."""

import subprocess
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker.gpu.model import Gpu
from stoker.items.parallel.held_gpus import held_gpus
from stoker.items.parallel.schedule import Item, Schedule, longest_first
from stoker.items.parallel.template import command_for

AWKWARD = """a b;$(echo no)`echo no`'"\\ * {#}\n#é"""


def test_placeholders():
    filled = command_for(["x", "{}", "{.}:{/}", "{/.}-{#}", "${#}{a}"], "t/a.b.py", 7)
    assert filled == ["x", "t/a.b.py", "t/a.b:a.b.py", "a.b-7", "${#}{a}"]
    assert command_for(["x", "-v"], AWKWARD, 1) == ["x", "-v", AWKWARD]


@pytest.mark.parametrize(
    "template",
    [
        ["printf", "%s", "{}"],
        ["sh", "-c", "printf %s {}"],
        ["sh", "-c", 'printf %s "$1"', "sh", "{}"],
        ["env", "A=1", "/bin/sh", "-ec", 'printf %s "{}"'],
        ["bash", "-eo", "pipefail", "-c", "printf %s '{}'"],
        ["bash", "-c", """: "it's # a" 'b\\' \\" # don't\nprintf %s "$(printf %s {})\""""],
    ],
)
def test_an_item_is_text_even_in_a_shells_script(template):
    assert subprocess.check_output(command_for(template, AWKWARD, 1), text=True) == AWKWARD


def test_unknown_items_go_first_and_then_the_longest():
    items = [Item(text, number) for number, text in enumerate("abcde")]
    assert [item.text for item in longest_first(items, {"a": 1, "c": 9, "d": 5})] == list("becda")


@settings(max_examples=150, deadline=None)
@given(st.integers(1, 12), st.integers(1, 4), st.integers(1, 3), st.randoms())
def test_whatever_goes_wrong_each_item_ends_once_or_has_no_gpu_left(count, gpus, per_gpu, random):
    items = [Item(str(number), number) for number in range(count)]
    schedule = Schedule(items, gpus, per_gpu)
    running, ended, withdrawn, tries = {}, [], set(), Counter()
    while True:
        for item, gpu in schedule.starts():
            running[item] = gpu
            sharers = [other for other in running if running[other] == gpu]
            assert gpu not in withdrawn
            assert len(sharers) <= (1 if any(other.must_be_alone for other in sharers) else per_gpu)
        if not running:
            break
        gpu = running.pop(item := random.choice(list(running)))
        trouble = random.choice(["", "", "", "out of memory", "out of memory", "fault", "not started"])
        if trouble in ("fault", "not started"):
            withdrawn.add(gpu)
            schedule.withdraw(gpu)
        tries[item] += trouble != "not started"
        if not schedule.end(item, gpu, trouble):
            ended.append(item)
    assert Counter(ended + schedule.waiting) == Counter(items)
    assert not schedule.waiting or len(withdrawn) == gpus
    assert max(tries.values()) <= 3


def amd(number, selector):
    return Gpu(f"renderD{128 + number}", "amd", "gfx90a", "MI210", str(number), str(selector))


def nvidia(letter, number):
    return Gpu(f"GPU-{letter}", "nvidia", "sm90", "H100", letter, f"GPU-{letter}", number=number)


@pytest.mark.parametrize(
    ("env", "discovered", "expected"),
    [
        ({"ROCR": "2,3", "HIP": "0,1"}, [amd(n, n) for n in range(4)], {"renderD130": "2", "renderD131": "3"}),
        ({"ROCR": "3,2", "HIP": "0"}, [], {"renderD131": "3"}),
        ({"ROCR": "3", "HIP": "0"}, [amd(n, n) for n in range(4)], {"renderD131": "3"}),
        ({}, [], {"renderD130": "0", "renderD131": "1"}),
        ({"CUDA": "1"}, [], {"renderD131": "1"}),
        ({}, [amd(3, 0)], {"renderD131": "0"}),
    ],
    ids=["host", "reordered", "narrowed", "container", "narrowed in a container", "only one was passed"],
)
def test_amd_numbers(env, discovered, expected):
    env = {f"{name}_VISIBLE_DEVICES": value for name, value in env.items()} | {"STOKER_GPUS": "renderD130,renderD131"}
    gpus = held_gpus(env, discovered)
    assert {gpu.id: gpu.variables["ROCR_VISIBLE_DEVICES"] for gpu in gpus} == expected
    assert {(env | gpu.variables).get(f"{name}_VISIBLE_DEVICES", "0") for gpu in gpus for name in ("HIP", "CUDA")} == {
        "0"
    }


@pytest.mark.parametrize(
    ("listed", "discovered", "expected"),
    [
        ("4,10", [], {"GPU-a": "4", "GPU-b": "10"}),
        ("GPU-a,GPU-b", [], {"GPU-a": "GPU-a", "GPU-b": "GPU-b"}),
        ("10", [nvidia("x", 0), nvidia("a", 4), nvidia("b", 10)], {"GPU-b": "10"}),
        (None, [nvidia("a", 0), nvidia("b", 1)], {"GPU-a": "0", "GPU-b": "1"}),
        ("", [], {}),
    ],
)
def test_nvidia_numbers(listed, discovered, expected):
    env = {"STOKER_GPUS": "GPU-a,GPU-b"} | ({} if listed is None else {"CUDA_VISIBLE_DEVICES": listed})
    assert {gpu.id: gpu.variables["CUDA_VISIBLE_DEVICES"] for gpu in held_gpus(env, discovered)} == expected
