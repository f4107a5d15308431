"""Creates the containers that a workflow declares: the job's own, its services, and those of Docker actions.

`stoker.containers` is the layer below. It restricts any use of Docker or Podman to one job, and cleans up after it.
"""
