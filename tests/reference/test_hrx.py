"""llama.cpp's hrx.yml: a job container for each architecture, a custom shell, ccache and benchmark files."""

import json
import shutil

from reference import standins
from reference.standins import artifact, jobs_of, program, put
from support import kubernetes as cluster
from support.engines import FULL
from support.hosts import vanish
from support.node import give_node, needs_node
from support.shared import needs_shared

pytestmark = [needs_shared, needs_node()]

SCRIPTS = {
    "Install ROCm build dependencies": "install-rocm-deps.sh",
    "Checkout HRX": "checkout-hrx.sh",
    "Fetch ROCm assets": "fetch-rocm-assets.sh",
    "GPU health check": "runner-health.sh",
    "Build HRX": "build-hrx.sh",
    "Validate HRX": "validate-hrx.sh",
    "Build llama.cpp with HRX": "build-llama-hrx.sh",
}
BUILD = """
    import shutil
    (folder := Path(os.environ["LLAMA_BUILD_DIR"], "bin")).mkdir(parents=True)
    shutil.copy(Path(os.environ["LLAMA_SRC_DIR"], "test-backend-ops"), folder)
"""
# Every tenth run on gfx1151 gives the NaN that the workflow's loop counts.
BACKEND_OPS = """#!/bin/sh
echo >> /work/runs
if [ $GGML_HRX_AMDGPU_TARGETS = gfx1151 ] && [ $(($(wc -l < /work/runs) % 10)) = 0 ]; then
    printf '\\033[1;31m[MUL_MAT] NaN at index 0\\033[0m\\n'; exit 1
fi
echo "$* 1/1 tests passed"
"""
TOOL = """
    (output := Path(args[-1])).parent.mkdir(exist_ok=True)
    output.write_text(json.dumps({"target": os.environ["GGML_HRX_AMDGPU_TARGETS"], "built": os.path.exists(args[1])}))
"""
CCACHE_SCRIPT = """
    const { env } = process;
    const inContainer = require('fs').existsSync('/.dockerenv');
    console.log('ccache', env.INPUT_KEY, env['INPUT_EVICT-OLD-FILES'], env.INPUT_SAVE, inContainer, env.STATE_dir);
    require('fs').appendFileSync(env.GITHUB_STATE, 'dir=.ccache\\n');
"""
CCACHE = """
    inputs: {key: {}, evict-old-files: {}, save: {default: 'true'}}
    runs: {using: node20, main: index.js, post: index.js}
"""
LEGS = {
    "gfx1151_strix-halo": ("gfx1151", "renderD129", "rocwmma_dev_gfx1151", 5),
    "gfx1201_9070": ("gfx1201", "renderD130", "rocwmma_dev_gfx120X-all", 0),
}


def set_up_stand_ins(box, image):
    standins.install(box, "hrx.yml")
    standins.machine(box, {}, *({"gfx_target_version": version, "device_id": 0} for version in (110501, 120001)))
    put(box, "test-backend-ops", BACKEND_OPS)
    bench = box.remote("AaronStGeorge/llamacpp_ci", {"README": "the default branch has no scripts"})
    box.git("switch", "-qc", "runner-health", folder=bench)
    for name in SCRIPTS.values():
        put(box, f"scripts/hrx/{name}", program(BUILD if name == "build-llama-hrx.sh" else ""), bench)
    for name in ("env", "runtime-env"):
        box.write(f"scripts/hrx/{name}.sh", f'export SOURCED="$SOURCED {name}"\n', bench)
    for name in ("run-op-test.py", "run-op-perf.py"):
        put(box, f"tools/{name}", program(TOOL), bench)
    box.commit(folder=bench)
    box.git("switch", "-q", "main", folder=bench)
    box.git(
        "tag", "v1.2.21", folder=box.remote("ggml-org/ccache-action", {"action.yml": CCACHE, "index.js": CCACHE_SCRIPT})
    )
    give_node(box)
    standins.configure(box, f'[containers.images]\n"ghcr.io/rocm/no_rocm_image_ubuntu24_04" = "{image}"\n')


def run_pull_request(box, *flags):
    box.commit()
    box.git("branch", "hrx-integration")
    return box.run("--event", "pull_request", "--branch", "change", "--base", "hrx-integration", *flags)


def test_a_pull_request(docker_box):
    box = docker_box
    set_up_stand_ins(box, box.engine.image(FULL))
    result = run_pull_request(box)
    jobs = {job.matrix["name"]: job for job in jobs_of(box, result)}
    assert jobs.keys() == LEGS.keys()
    for name, (target, node, extra, failures) in LEGS.items():
        job = jobs[name]
        assert (set(job.outcomes.values()), job.gpus) == ({"success"}, [node])
        assert f"\nmatrix.name={name} gpu_target={target} " in job.logs["Debug (runner identity)"]
        for step, script in SCRIPTS.items():
            call = job.call(step)
            assert (call.line, call.in_container, call.uid, call.nodes) == (script, True, 0, ["kfd", node])
            assert (call.cwd, call.env["HOME"]) == ("/__w/repo/repo", "/github/home")
            assert f"+ /__w/repo/repo/bench/scripts/hrx/{script}\n" in job.logs[step]
            assert (call.env["GGML_HRX_AMDGPU_TARGETS"], call.env["HRX_EXTRA_ROCM_ARTIFACTS"]) == (target, extra)
            assert "ROCR_VISIBLE_DEVICES" not in call.env
        assert f"ccache {target} 1d true true undefined" in job.logs["ccache"]
        assert f"ccache {target} 1d true true .ccache" in job.logs["Post ccache"]
        tally = f"{failures}/50 FAIL (pass={50 - failures}, other=0)"
        assert any(tally in annotation["message"] for annotation in job.annotations)
        for step in ("correctness", "benchmark"):
            call = job.call(f"Run sample MUL_MAT {step} config on HRX")
            assert call.args[:2] == ["--test-backend-ops", "/work/llama-build/bin/test-backend-ops"]
            assert call.env["SOURCED"] == " env runtime-env"
        files = artifact(box, result, f"benchmark-results-{name}")
        assert {file: json.loads(text) for file, text in files.items()} == {
            f"sample-mul-mat-f16-hrx-{kind}.jsonl": {"target": target, "built": True} for kind in ("test", "perf")
        }
    assert (box.engine.containers(), box.engine.networks(), box.leftovers()) == ([], [], [])


def test_a_pull_request_on_kubernetes(kubernetes_pool, kubernetes):
    """Each node has one of the two GPUs. The pods find Node in a volume, since they cannot download it."""
    box = kubernetes_pool.box
    set_up_stand_ins(box, cluster.FULL)
    hardware = {}
    for node, gpu, device in (("east", 1, "1586"), ("west", 2, "7550")):
        root = shutil.copytree(box.host, box.top / f"{node}-hrx")
        for other in {0, 1, 2} - {gpu}:
            vanish(root, other)
        hardware[node] = root, {"amd.com/gpu.device-id": device}
    kubernetes.equip(**hardware)
    standins.configure(
        box,
        f"""
        [pools.lab]
        kind = "kubernetes"
        pod.volumes = [{{name = "tools", hostPath.path = "{box.store}/tools"}}]
        pod.containers = [{{name = "job", volumeMounts = [{{name = "tools", mountPath = "/stoker/home/tools"}}]}}]
        """,
    )
    result = run_pull_request(box, "--on", "lab")
    jobs = {job.matrix["name"]: job for job in jobs_of(box, result)}
    assert {name: job.machine for name, job in jobs.items()} == dict(zip(LEGS, hardware, strict=True))
    for name, (target, node, _, failures) in LEGS.items():
        job = jobs[name]
        assert (set(job.outcomes.values()), job.gpus, job.call("Build HRX").uid) == ({"success"}, [node], 0)
        assert f"ccache {target} 1d true false .ccache" in job.logs["Post ccache"]
        assert any(f"{failures}/50 FAIL" in annotation["message"] for annotation in job.annotations)
        assert len(artifact(box, result, f"benchmark-results-{name}")) == 2
    assert kubernetes.remains() == []
