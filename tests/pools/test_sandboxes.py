"""Every kind of pool gives its jobs a sandbox, and Slurm's commands work from one."""

import pytest
from support.box import IN_SANDBOX

pytestmark = pytest.mark.skipif(IN_SANDBOX, reason="the tests run in a sandbox themselves")


@pytest.mark.parametrize("kind", ["ssh", "vast", "slurm"])
def test_a_job_has_the_usual_paths_and_only_its_gpu(request, kind):
    pool = request.getfixturevalue(f"{kind}_pool")
    pool.configure()
    look = "mark $PPID $GITHUB_WORKSPACE $ROCR_VISIBLE_DEVICES $(ls $STOKER_SYSROOT/dev/dri | grep -c renderD)"
    pool.box.steps(f"- run: {look}", "runs-on: gpu")
    pool.box.run()
    assert pool.box.marks == ["1 /stoker/work/repo/repo 0 1"]


def test_srun_finds_the_job_s_files(slurm_pool):
    """A job that names it keeps the host's paths, and one that calls it from a script has them translated."""
    box = slurm_pool.box
    slurm_pool.configure()
    box.write("task.sh", 'srun sh -c \'cat note "$GITHUB_WORKSPACE/note" "$0"\' "$PWD/note"')
    box.write("note", "here\n")
    box.jobs("""
        script:
          runs-on: gpu
          steps:
            - uses: actions/checkout@v4
            - run: mark $(sh task.sh) $(squeue -h -j $SLURM_JOB_ID -o %T)
        step:
          runs-on: gpu
          needs: script
          env: {LAUNCHER: srun}
          steps:
            - uses: actions/checkout@v4
            - run: ln -s $PWD/note link; mark $($LAUNCHER cat link) $PPID
    """)
    box.run()
    assert box.marks == ["here here here RUNNING", "here 1"]
