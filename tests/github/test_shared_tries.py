"""A try that fails on a shared GPU, under the service: what GitHub, the pages and the metrics are told of it."""

from support.packing import legs, packing_host

RUNNERS = "[runners.small]\ngpus = 1\npack = true\n[health]\ncanary = false\n"
FAILS_ONCE = """
mark here $LEG; await go
if [ $LEG = a ] && ! grep -q failed {marks}; then mark failed; echo '::error file=k.py::no memory'; exit 1; fi
"""


def test_a_shared_try_is_nobodys_failure_even_across_a_restart(box, site):
    packing_host(box)
    legs(box, "a, b")
    box.command("check", "true")
    box.commit()
    with site.served(runners=RUNNERS) as server:
        site.push()
        site.settle()
        box.command("check", FAILS_ONCE.format(marks=box.top / "mark"))
        box.write("change", "")
        box.commit()
        site.push()
        box.marked("here a")
        box.marked("here b")
        server.kill()
        server.start()
        box.mark("go")
        run = site.settle()[-1]

        (void,) = run["retried"]
        assert (run["conclusion"], void["name"], void["shared_gpus"]) == ("success", "a (a)", True)
        page = server.http.get(f"/runs/{run['id']}", headers=server.token()).text
        assert "it shared its GPUs" in page and "What failed" not in page
        page = server.http.get(f"/jobs/{void['job_id']}", headers=server.token()).text
        assert "shared its GPUs" in page and "To repeat it" not in page
        labels = {"project": server.name, "conclusion": "cancelled", "machine_fault": "false"}
        assert server.metric("stoker_jobs_ended_total", **labels) == 1
    assert set(site.results(site.head).values()) == {"success"}
    assert {check["conclusion"] for check in site.check_runs} == {"success", "cancelled"}
    assert not any(site.annotations.values())
