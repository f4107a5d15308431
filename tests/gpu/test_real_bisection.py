"""`stoker bisect` on a real NVIDIA GPU, with a Triton kernel that one commit slows."""

import sys
from importlib.util import find_spec

import pytest
from support import nvidia

pytestmark = pytest.mark.gpu

KERNEL = """
    import torch, triton, triton.language as tl

    @triton.jit
    def scale(source, target, BLOCK: tl.constexpr):
        offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(target + offsets, 2 * tl.load(source + offsets))

    BLOCK = {block}
    source = torch.rand(2**26, device="cuda")
    target = torch.empty_like(source)
    milliseconds = triton.testing.do_bench(lambda: scale[(source.numel() // BLOCK,)](source, target, BLOCK))
    assert torch.equal(target, 2 * source)
    print("benchmark,value,unit", f"scale,{{milliseconds}},ms", sep="\\n")
"""


def test_the_commit_that_slowed_a_kernel_is_found(box):
    nvidia.real_gpu()
    if not all(map(find_spec, ("torch", "triton"))):
        pytest.skip("it needs PyTorch and Triton beside the GPU")
    del box.env["STOKER_SYSROOT"]
    box.steps(f"- uses: actions/checkout@v4\n- run: {sys.executable} kernel.py > results.csv", "runs-on: gpu-1")
    commits = []
    for number in range(17):
        box.write("kernel.py", KERNEL.format(block=128 if number >= 11 else 1024))
        commits.append(box.commit(f"change {number}"))

    started = box.start("bisect", "--good", commits[0], "--job", "a", "--benchmark", "scale", "--json")
    started.process.wait(500)
    done = started.finish()

    print(done.err)
    assert (done.json["verdict"], done.json["commit"]) == ("commit", commits[11])
