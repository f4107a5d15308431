"""A disk that jobs have filled is not the machine's fault, however they did it."""

from support.disks import small_disk
from support.engines import SMALL


def test_several_legs_that_fill_the_disk_together(box):
    box.write("stoker.toml", '[runners."ubuntu-*"]\ngpus = 0')
    box.steps(
        """
        - run: |
            mark up ${{ matrix.leg }}; for leg in 1 2 3 4 5; do await up $leg; done
            head -c 8M /dev/zero > first; mark wrote ${{ matrix.leg }}
            for leg in 1 2 3 4 5; do await wrote $leg; done
            cat /dev/zero > second || sleep 1; exit 1
        """,
        job="strategy: {fail-fast: false, matrix: {leg: [1, 2, 3, 4, 5]}}",
    )
    with small_disk(box, "56m"):
        jobs = box.run("--jobs", 5, status=None).json["runs"][0]["jobs"]
    assert [(job["conclusion"], job["machine_fault"]) for job in jobs] == [("failure", False)] * 5


def test_a_container_that_fills_the_disk_outside_the_workspace(docker_box):
    box, disk = docker_box, docker_box.engine.folder / "small"
    box.engine.inside("sh", "-c", f"mkdir {disk} && mount -t tmpfs -o size=64m tmpfs {disk}")
    box.env["STOKER_HOME"] = str(disk / "store")
    box.steps(f"- run: docker run --rm -v {disk}:/disk {SMALL} sh -c 'cat /dev/zero > /disk/layer'")
    (job,) = box.run(status=None).json["runs"][0]["jobs"]
    box.engine.inside("umount", "--lazy", disk)
    assert (job["conclusion"], job["machine_fault"]) == ("failure", False)
