"""The places where jobs run: this machine, SSH hosts, a Slurm or Kubernetes cluster, or rentals from Vast.ai.

`pool` defines what the engine expects of a pool, and `registry` lists the kinds. Each kind is a sub-package whose
`backend` module implements `PoolBackend`. `base` holds what all kinds share: the engine's side of a job's agent.
"""
