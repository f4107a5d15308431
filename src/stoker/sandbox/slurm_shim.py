"""The program that runs when a step in a sandbox calls `srun`, `sbatch` or `salloc`.

Slurm starts the tasks outside the sandbox, so they get the host's paths for the job's folders, and its GPU numbers.
"""

import os
import re
import sys
from typing import NoReturn

from stoker.processes.programs import exec_program
from stoker.sandbox.view import current_view

PROGRAMS = ("srun", "sbatch", "salloc")


def main(program: str) -> NoReturn:
    view = current_view()
    assert view
    job_path = re.compile(rf"(?<![\w./-]){re.escape(view.root)}(?![\w.-])")

    def on_host(text: str) -> str:
        return job_path.sub(lambda _: view.host_paths[view.root], text)

    os.chdir(view.on_host(os.getcwd()))  # the job's folder is at the host's path here too
    env = {name: on_host(value) for name, value in os.environ.items()} | view.host_gpu_variables
    exec_program([program, *map(on_host, sys.argv[1:])], env)
