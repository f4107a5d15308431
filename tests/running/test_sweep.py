"""`stoker sweep`, on a stand-in machine with eight GPUs."""

import pytest
from support import hosts

# Every third try on one GPU fails.
FAILS_EVERY_THIRD_TRY = (
    "cd $STOKER_SYSROOT; [ $STOKER_GPUS != renderD133 ] || { echo >> n; [ $(($(wc -l < n) % 3)) != 0 ]; }"
)
BAD_GPU = "GPU-000000000000a005"


@pytest.fixture(autouse=True)
def host(box):
    hosts.amd_host(box.host, 8)
    box.command("kernel-test", FAILS_EVERY_THIRD_TRY)


def sweep(box, *flags, status=1):
    return box.stoker("sweep", "--job", "a", "--json", *flags, status=status).json


def test_the_one_bad_gpu_of_eight_is_named(box):
    box.jobs("""
        build:
          steps: [{run: mark build}]
        a:
          needs: build
          runs-on: mi210
          steps:
            - run: mark set-up; touch report
            - {name: Kernel tests, run: kernel-test}
            - run: mark later
            - {uses: actions/upload-artifact@v4, if: always(), with: {path: report}}
    """)
    box.commit()
    found = sweep(box, "--step", "kernel")
    assert [(place["gpus"], place["failures"], place["tries"]) for place in found["places"]] == [
        ([f"renderD{128 + n}"], 10 if n == 5 else 0, 30) for n in range(8)
    ]
    assert [finding["boards"] for finding in found["bad"]] == [[BAD_GPU]]
    low, high = found["places"][5]["interval"]
    assert low < 1 / 3 < high
    assert box.marks == ["build", *["set-up"] * 8]
    assert len(box.stoker("artifacts", "--json").json["artifacts"]) == 8
    assert BAD_GPU in box.stoker("blame", status=1).out
    assert {gpu["state"] for gpu in box.stoker("gpus", "--json").json["gpus"]} == {"free"}


def test_a_fail_pattern_counts_a_step_that_always_passes_and_the_gpu_can_be_quarantined(box):
    box.write("stoker.toml", "[verdicts]\nquarantine = true")
    box.steps("- {id: loop, run: kernel-test || echo MUL_MAT FAIL}", "runs-on: gpu-1")
    flags = ("--job", "a", "--step", "loop", "--repeat", 12, "--fail-pattern", r"\bFAIL$")
    text = box.stoker("sweep", *flags, status=1).out
    assert "renderD133 4 of 12 33% 14% to 61% bad 4 matching lines" in " ".join(text.split())
    assert [gpu["id"] for gpu in box.stoker("gpus", "--json").json["gpus"] if gpu["state"] != "free"] == ["renderD133"]
    assert len(sweep(box, "--step", "loop", "--repeat", 1, status=0)["places"]) == 7


def test_whole_jobs_in_groups_of_the_runners_size(box):
    box.steps("- run: '[ $STOKER_GPUS != renderD128,renderD129,renderD130 ]'", "runs-on: gpu-3\nconcurrency: one")
    places = sweep(box, "--repeat", 2)["places"]
    assert {gpu for place in places for gpu in place["gpus"]} == {f"renderD{128 + n}" for n in range(8)}
    assert sorted((len(place["gpus"]), place["tries"], place["failures"]) for place in places) == [
        (3, 2, 0),
        (3, 2, 0),
        (3, 2, 2),
    ]


def test_a_set_up_that_fails_does_not_count_as_a_try(box):
    box.steps("- run: echo no compiler; exit 1\n- {id: test, run: kernel-test}")
    result = box.stoker("sweep", "--job", "a", "--step", "test", status=1)
    assert "No try was made" in result.out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "takes one job"),
        ("--job a --step nothing", "has no step"),
        ("--job a --step test", "fits several steps"),
        ("--job a --fail-pattern (", "--fail-pattern"),
    ],
)
def test_bad_usage(box, flags, message):
    box.steps("- {name: Unit tests, run: mark ran}\n- {name: GPU tests, run: mark ran}")
    assert message in box.stoker("sweep", *flags.split(), status=2).err
    assert box.marks == []
