"""A stand-in machine on which steps can hold GPU memory, and workflows whose legs do."""

from support.hosts import NODES, amd_host, ras

GIB = 2**30
CAPACITY = 64
"""The GiB of each GPU."""
SETTINGS = """
[runners.small]
gpus = 1
pack = true
sandbox = false
[runners.whole]
gpus = 1
[health]
canary = false
command = "mark checked"
"""
# `hold GIB COMMAND` is what the driver would show of a process that has so much of the job's first GPU. It fails if
# that is more than is free. Without a sandbox, its process id is the one that the driver would know.
_HOLD = """
number=${{STOKER_GPUS%%,*}}; id=$((${{number#renderD}} + 872)); bytes=$(($1 * {gib})); shift
free={capacity}
for file in {processes}/*/vram_$id; do free=$((free - $(cat "$file" 2>&- || echo 0))); done
if [ $bytes -gt $free ]; then mark "refused $LEG"; echo "HIP out of memory. Tried to allocate $bytes bytes"; exit 1; fi
mkdir -p {processes}/$$; echo $bytes > {processes}/$$/new; mv {processes}/$$/new {processes}/$$/vram_$id
trap 'rm -r {processes}/$$' EXIT
trap 'exit 1' INT TERM
sleep 0.3
sh -ec "$*"
"""


def add_memory(box, root, gpu):
    box.write(f"{NODES}/{gpu + 1}/mem_banks/0/properties", f"heap_type 1\nsize_in_bytes {CAPACITY * GIB}\n", root)


def packing_host(box, gpus=1, settings=SETTINGS):
    amd_host(box.host, gpus)
    for number in range(gpus):
        ras(box.host, number)
        add_memory(box, box.host, number)
    processes = box.host / "sys/class/kfd/kfd/proc"
    box.command("hold", _HOLD.format(gib=GIB, capacity=CAPACITY * GIB, processes=processes))
    box.write("stoker.toml", settings)


def legs(box, names, job="", name="w.yml"):
    """Write a job whose legs run the commands `build` and `check`, which a test may change between runs."""
    steps = "- run: build\n- run: check\n- run: mark ended $LEG"
    keys = "runs-on: small\nenv: {LEG: '${{ matrix.leg }}'}\n"
    keys += f"strategy: {{fail-fast: false, matrix: {{leg: [{names}]}}}}\n"
    box.command("build", "true")
    return box.steps(steps, keys + job, name=name)
