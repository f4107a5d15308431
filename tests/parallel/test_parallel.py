"""`stoker parallel`, through the command line."""

import json
import os
import pty
import signal
import sys
from contextlib import suppress
from xml.etree import ElementTree

import pytest
from support import hosts
from support.box import parent_of, until
from support.engines import SMALL, container
from support.nvidia_hosts import NvidiaHost

from stoker.items.parallel.merging import merge
from stoker.reports import readers

PYTEST = [sys.executable, "-m", "pytest", "-q", *(f"-pno:{name}" for name in ("hypothesispytest", "xdist", "anyio"))]
LEAKS = "setsid sleep 300 >/dev/null 2>&1 & remember $! $$; "
NO_MEMORY = "echo 'torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB'"


def parallel(box, script, items, *flags, **options):
    return box.stoker("parallel", *flags, "--", "sh", "-c", script, ":::", *items.split(), **options)


def held(box, gpus):
    """Give the box GPUs, and its commands the variables of a job that holds them all."""
    hosts.amd_host(box.host, gpus)
    box.env["STOKER_GPUS"] = ",".join(f"renderD{128 + gpu}" for gpu in range(gpus))


def by_item(result, *keys):
    return {entry["item"]: tuple(entry[key] for key in keys) for entry in result.json["items"]}


def test_items_share_the_leased_gpus_and_their_output_stays_whole(box):
    hosts.amd_host(box.host, 4)
    script = (
        "echo {} on $STOKER_GPUS $ROCR_VISIBLE_DEVICES $HIP_VISIBLE_DEVICES; mark {}; mark $MASTER_PORT;"
        "for other in a b c d; do await $other; done; printf '{} ends' > /dev/stderr; [ {} != c ] || exit 7"
    )
    result = parallel(box, script, "a b c d", "--gpus", 2, "--per-gpu", 2, "--json", status=1)
    on = dict(zip("abcd", (0, 1, 0, 1), strict=True))
    assert by_item(result, "status", "gpus") == {
        item: (7 if item == "c" else 0, [f"renderD{128 + gpu}"]) for item, gpu in on.items()
    }
    for item, gpu in on.items():
        assert f"\n{item} on renderD{128 + gpu} {gpu} 0\n{item} ends\n" in result.err
    assert len(set(box.marks)) == 8
    assert "c: exit status 7: c ends\n" in result.err


def test_cuda_sees_one_gpu_and_an_xid_takes_it_out_of_service(box):
    host = NvidiaHost(box, 2)
    xid = f"echo '4,1,1,-;NVRM: Xid (PCI:0000:01:00): 79, GPU has fallen off the bus' >> {box.host}/dev/kmsg"
    script = f"mark {{}} $(cuda-gpus); if [ $STOKER_GPUS = {host.ids[0]} ]; then {xid}; exit 1; fi"
    parallel(box, script, "a b c")
    assert sorted(box.marks) == sorted([f"a {host.ids[0]}", *(f"{item} {host.ids[1]}" for item in "abc")])


def test_it_leases_no_more_gpus_than_there_are_items_and_takes_times_from_a_pipe(box):
    hosts.amd_host(box.host, 3)
    hosts.outsider(box.host, 1, 0)
    os.mkfifo(pipe := box.top / "times")
    run = box.start("parallel", "--json", "--times", pipe, "true", ":::", "a")
    pipe.write_text('{"a": 1}')
    assert "Running 1 item on 1 GPU," in run.finish().err


def test_it_learns_which_items_are_long_and_needs_no_gpu(box):
    first = parallel(box, "echo {}; echo apart >&2; sleep {}", "0 0.3")
    assert (first.out, "with no GPU" in first.err) == ("0\n0.3\n", True)
    assert (
        parallel(box, "echo {}; echo apart >&2; sleep {}", "0 0.3 0.01", "-q").text == "0.01\n0.3\n0\n" + "apart\n" * 3
    )


@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        (["true", "a"], 2, "exactly one ':::'"),
        ([":::", "a"], 2, "no command"),
        (["echo {}", ":::", "a"], 2, "no shell runs the command"),
        (["A=1", "true", ":::", "a"], 2, "no shell runs the command"),
        (["--times", "missing.json", "true", ":::", "a"], 2, "missing.json"),
        (["--gpus", "1", "true", ":::", "a"], 3, "no GPU"),
    ],
)
def test_refusals(box, args, status, message):
    assert message in box.stoker("parallel", "--json", *args, status=status).json["error"]["message"]


def test_no_items_and_no_such_program(box):
    held(box, 1)
    assert box.stoker("parallel", "--json", "true", ":::").json["items"] == []
    result = box.stoker("parallel", "--json", "{}", ":::", "no-such-program", "true", status=1)
    assert by_item(result, "status") == {"no-such-program": (127,), "true": (0,)}


def test_only_an_item_that_lacked_memory_while_sharing_is_repeated_and_then_alone(box):
    held(box, 1)
    script = f"""
        mark {{}} starts; await small starts
        case {{}} in
            big) mkdir tried && {{ {NO_MEMORY}; exit 1; }} ;;
            huge) {NO_MEMORY}; exit 1 ;;
            wrong) echo '    except torch.OutOfMemoryError as e: print("a")'; exit 2 ;;
            small) await big starts; sleep 0.3 ;;
        esac
        mark {{}} ends
    """
    result = parallel(box, script, "big huge wrong small", "--per-gpu", 4, "--json", status=1)
    assert by_item(result, "status", "tries") == {"big": (0, 2), "huge": (1, 2), "wrong": (2, 1), "small": (0, 1)}
    assert box.marks[4:] in (
        ["small ends", "big starts", "big ends", "huge starts"],
        ["small ends", "huge starts", "big starts", "big ends"],
    )


def breaks_its_gpu(box):
    folder = f"{box.host}/sys/class/drm/$STOKER_GPUS/device/ras"
    return f"echo 'ue: 1' > {folder}/draft; mv {folder}/draft {folder}/umc_err_count"


def test_the_items_on_a_gpu_that_faults_move_to_another(box):
    hosts.amd_host(box.host, 2)
    hosts.ras(box.host, 0)
    script = f"""
        mark {{}} $STOKER_GPUS
        case {{}}-$STOKER_GPUS in
            a-renderD128) await c renderD128; {breaks_its_gpu(box)}; exit 1 ;;
            c-renderD128) sleep 300 ;;
        esac
        await c renderD128
    """
    result = parallel(box, script, "a b c d e f", "--per-gpu", 2, "--json")
    assert by_item(result, "gpus", "tries") == {item: (["renderD129"], 1 + (item in "ac")) for item in "abcdef"}
    assert sorted(mark for mark in box.marks if "128" in mark) == ["a renderD128", "c renderD128"]


def test_a_job_goes_on_when_one_of_its_gpus_faults(box):
    hosts.amd_host(box.host, 2)
    hosts.ras(box.host, 0)
    script = "mark {} $STOKER_GPUS; await noticed; [ $STOKER_GPUS = renderD129 ] || sleep 300"
    box.steps(f"- run: |\n    stoker parallel -- sh -c '{script}' ::: a b\n- run: mark next step", "runs-on: gpu-2")
    run = box.start("run")
    box.marked("a renderD128")
    hosts.ras(box.host, 0, uncorrectable=1)
    run.wait_for_output("renderD128 is quarantined")
    box.mark("noticed")
    assert "trying once more" not in run.finish().text
    assert sorted(box.marks) == ["a renderD128", "a renderD129", "b renderD129", "next step", "noticed"]


def test_in_a_container_a_fault_that_only_the_kernels_log_shows_moves_the_item(docker_box):
    box = docker_box
    hosts.amd_host(box.host, 2)
    volumes = [f"{box.host}/{path}:/machine/{path}" for path in ("sys", "dev/dri", "dev/kfd")]
    job = "runs-on: gpu-2\n" + container(box, volumes=volumes, env={"STOKER_SYSROOT": "/machine"})
    script = "mark $STOKER_GPUS; [ $STOKER_GPUS = renderD129 ] || sleep 300"
    box.steps(f"- run: |\n    stoker parallel -- sh -c '{script}' ::: a", job)
    run = box.start("run")
    box.marked("renderD128")
    hosts.kernel_says(box.host, 0, "GPU reset(2) failed")
    text = run.finish().text
    assert ("gets no further item: GPU reset(2) failed" in text, "trying once more" in text) == (True, False)
    assert box.marks == ["renderD128", "renderD129"]


def test_an_item_that_hangs_is_stopped_when_its_gpu_is_quarantined(box):
    held(box, 2)
    script = "mark $STOKER_GPUS; [ $STOKER_GPUS = renderD129 ] || sleep 300"
    run = box.start("parallel", "--json", "sh", "-c", script, ":::", "a")
    box.marked("renderD128")
    box.stoker("quarantine", "add", "renderD128", "--reason", "it smokes")
    assert by_item(run.finish(), "gpus", "tries") == {"a": (["renderD129"], 2)}


def test_when_no_gpu_is_left_every_item_is_accounted_for(box):
    held(box, 1)
    hosts.ras(box.host, 0)
    result = parallel(
        box, f"echo output of {{}}; [ {{}} = a ] || {{ {breaks_its_gpu(box)}; exit 4; }}", "a b c", "--json", status=3
    )
    assert by_item(result, "status", "machine_fault") == {"a": (0, False), "b": (4, True), "c": (None, True)}
    assert "output of b" in result.err
    assert "c: no GPU was left to run it" in result.err


def test_an_items_leftovers_are_gone_before_the_next_starts(box):
    held(box, 1)
    parallel(box, "flock -n gpu setsid env -i sh -c 'sleep 300 &'", "a b")


@pytest.mark.parametrize("victim", ["interrupted", "group", "runner", "keeper"])
def test_nothing_is_left(box, victim):
    hosts.amd_host(box.host, 1)
    if victim != "interrupted":  # there is then no supervisor to clean up
        box.env["STOKER_GPUS"] = "renderD128"
    box.env["TMPDIR"] = str(box.repo)
    script = f"[ {{}} = b ] || {{ echo so far; {LEAKS}mark ready; sleep 300; }}"
    run = box.start("parallel", "--json", "sh", "-c", script, ":::", "a", "b", start_new_session=True)
    box.marked("ready")
    if victim == "interrupted":
        run.process.terminate()
        result = run.finish(130)
        assert by_item(result, "status", "conclusion") == {"a": (143, "cancelled"), "b": (None, "cancelled")}
        assert "so far" in result.err
    else:
        pid = {"group": -run.process.pid, "runner": run.process.pid, "keeper": parent_of(box.remembered[1])}[victim]
        os.kill(pid, signal.SIGKILL)
        run.finish(1 if victim == "keeper" else -9)
    until(lambda: not box.leftovers() and not any(box.repo.glob("stoker-*")), "the clean-up")


def test_a_terminal_gets_a_bar(box):
    held(box, 1)
    ours, theirs = pty.openpty()
    box.env["TERM"] = "xterm"
    parallel(box, "echo {}", "a b", stdout=theirs, stderr=theirs)
    os.close(theirs)
    shown = b""
    with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        while data := terminal.read(4096):
            shown += data
    assert f"{'█' * 10}{'░' * 10} 1/2" in shown.decode()


def write_tests(box):
    box.write("test_a.py", "def test_passes(): pass\ndef test_fails(): assert 1 == 2\n")
    box.write("test_none.py", "import pytest\npytest.importorskip('no_such_module')\n")
    box.write(
        "test_big.py",
        """
        import os
        def test_passes(): pass
        def test_needs_it_all():
            if not os.path.exists("tried"):
                os.mkdir("tried")
                raise RuntimeError("HIP out of memory. Tried to allocate 9.00 GiB")
        """,
    )
    return ["test_big.py", "test_a.py", "test_none.py"]


def outcomes(path):
    with path.open("rb") as file:
        report = readers.read(file, path.name)
    assert not report.problem
    return sorted(zip(report.tests, report.outcomes(), strict=True))


OUTCOMES = [
    ("test_a.py::test_fails", "failed"),
    ("test_a.py::test_passes", "passed"),
    ("test_big.py::test_needs_it_all", "passed"),
    ("test_big.py::test_passes", "passed"),
    ("test_none.py", "skipped"),
]


def test_pytests_reports_are_merged_wherever_their_paths_are_set(box):
    held(box, 1)
    files = write_tests(box)
    box.write("pytest.ini", "[pytest]\naddopts = --json-report\n")
    box.env["PYTEST_ADDOPTS"] = "--report-log=out/log.jsonl"
    command = [*PYTEST, "{}", "--junitxml", "out/report.xml"]
    result = box.stoker("parallel", "--json", "--per-gpu", 3, "--", *command, ":::", *files, status=1)
    assert by_item(result, "status") == {"test_a.py": (1,), "test_big.py": (0,), "test_none.py": (0,)}
    reports = [box.repo / ".report.json", *(box.repo / "out").iterdir()]
    assert sorted(result.json["reports"]) == sorted(map(str, reports))
    assert [outcomes(path) for path in reports] == [OUTCOMES] * 3
    [suite] = ElementTree.parse(box.repo / "out/report.xml").getroot()
    assert [suite.get(total) for total in ("tests", "failures", "skipped")] == ["5", "1", "1"]
    assert json.loads(reports[0].read_text())["summary"]["total"] == 4


def test_in_a_job_it_uses_the_jobs_gpus_and_each_test_is_stored_once(box):
    hosts.amd_host(box.host, 4)
    files = " ".join(write_tests(box))
    box.start("exec", "sh", "-c", "mark first GPU taken; sleep 300")
    box.marked("first GPU taken")
    script = (
        f"mark $STOKER_GPUS $ROCR_VISIBLE_DEVICES; {' '.join(PYTEST)} {{}} --junitxml=r-{{#}}.xml;"
        "status=$?; test -s r-{#}.xml || exit 9; exit $status"
    )
    step = f"stoker parallel --per-gpu 2 -- sh -c '{script}' ::: {files}"
    box.steps(f"- uses: actions/checkout@v4\n- run: |\n    {step}", "runs-on: gpu-2")
    [job] = box.run(status=1).json["runs"][0]["jobs"]
    assert set(box.marks[1:]) == {f"{gpu} {number}" for number, gpu in enumerate(job["gpus"])}
    [log] = box.store.glob("logs/*/*-2.log")
    assert log.read_text().count("##[group]✓") == 2
    [stored] = box.stoker("tests", "--json", status=1).json["jobs"]
    assert (stored["passed"], stored["failed"], stored["skipped"]) == (3, 1, 1)
    assert "test_fails" in str(job["likely_cause"])


def test_a_report_at_a_path_that_cannot_be_changed_is_saved_after_each_item(box):
    held(box, 1)
    result = parallel(box, """echo '<testsuite name="s"><testcase name="{}"/></testsuite>' | tee r.xml""", "a b")
    assert outcomes(box.repo / "r.xml") == [("a", "passed"), ("b", "passed")]
    assert f"all items write {box.repo}/r.xml" in result.err


def report_writer(box, path):
    """Give the box the command `suite`, which writes its report where nothing in the command line says."""
    held(box, 1)
    box.command("suite", f"""mkdir -p out; echo '<testsuite name="s"><testcase name="'$1'"/></testsuite>' > {path}""")


def test_a_report_that_only_a_wrapper_names_is_found_and_merged(box):
    report_writer(box, "out/r.xml")
    result = parallel(box, "suite {}; [ {} != a ]", "a b c", status=1)
    assert [test for test, _ in outcomes(box.repo / "out/r.xml")] == ["a", "b", "c"]
    assert "all items write" in result.err
    assert os.listdir(box.repo / "out") == ["r.xml"]


def test_reports_that_are_overwritten_before_any_item_ends_raise_a_warning(box):
    report_writer(box, "out/r.xml")
    result = parallel(box, "[ {} = a ] || await a; suite {}; mark {}; await b", "a b", "--per-gpu", 2)
    assert f"tests may be lost: {box.repo}/out/r.xml has the results of only 1 of 2 items" in result.err


def test_a_wrapper_that_gives_each_item_its_own_report_is_left_alone(box):
    report_writer(box, "out/$1.xml")
    assert "warning" not in parallel(box, "[ {} = none ] || suite {}", "a b c none").err
    assert [outcomes(path) for path in sorted(box.repo.glob("out/*"))] == [[(item, "passed")] for item in "abc"]


def test_a_report_that_a_script_names_is_kept_apart_also_in_another_folder(box):
    held(box, 1)
    box.write("build/keep")
    box.env["OUT"] = str(box.top)
    script = """
        cd build; echo '<testsuite name="s"><testcase name="{}"/></testsuite>' > r.xml; mark {}; await a; await b
        sh -c 'cp r.xml "${1#*=}"' tool --junit-file=${OUT}/copy.xml
    """
    assert "warning" not in parallel(box, script, "a b", "--per-gpu", 2).err
    assert outcomes(box.repo / "build/r.xml") == outcomes(box.top / "copy.xml") == [("a", "passed"), ("b", "passed")]
    assert not list(box.top.rglob("*.part-*"))


@pytest.mark.parametrize(("data_file", "is_shared"), [(".coverage", True), (".coverage.{#}", False)])
def test_items_that_share_a_file_of_coverage_data_raise_a_warning(box, data_file, is_shared):
    """The conftest.py declares pytest-cov's option, which is all that Stoker reads of it."""
    held(box, 1)
    box.write("conftest.py", "def pytest_addoption(parser): parser.addoption('--cov', dest='cov_source')")
    box.write("test_a.py", "def test_a(): pass\ndef test_b(): pass\n")
    command = ["env", f"COVERAGE_FILE={data_file}", *PYTEST, "--cov=src", "-k", "{}"]
    assert ("coverage combine" in box.stoker("parallel", *command, ":::", "test_a", "test_b").err) == is_shared


def test_a_damaged_report_is_left_out_of_a_merge(tmp_path):
    parts = [tmp_path / f"{name}.xml" for name in "abc"]
    for part in parts:
        suite = f'<testsuite name="{part.stem}"><testcase name="{part.stem}"/></testsuite>'
        part.write_text(f'<testsuites tests="1">{suite}</testsuites>')
    parts[1].write_text(parts[1].read_text()[:-20])
    assert merge(parts, merged := tmp_path / "all.xml") == [parts[1]]
    assert outcomes(merged) == [("a", "passed"), ("c", "passed")]
    assert ElementTree.parse(merged).getroot().get("tests") == "2"


def test_an_items_container_gets_only_its_gpu(docker_box):
    hosts.amd_host(docker_box.host, 2)
    command = f"docker run --rm --device /dev/dri {SMALL} ls /dev/{{}}".split()
    assert sorted(docker_box.stoker("parallel", *command, ":::", "dri", "dri").out.split()) == [
        "renderD128",
        "renderD129",
    ]
