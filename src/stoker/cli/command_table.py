"""The commands: where each is defined, under which heading `--help` lists it, and examples of its use."""

SECTIONS: dict[str, dict[str, tuple[str, ...]]] = {
    "Workflows": {
        "run": (
            "workflows.run:run",
            "",
            "ci.yml --job test --matrix python=3.12 --shell-on-failure",
            "--event pull_request --secret HF_TOKEN",
            "nightly.yml --on lab",
        ),
        "plan": ("workflows.plan:plan", "", "--event pull_request --base main --json"),
        "check": ("workflows.check:check", "", "nightly.yml --ignore gpu-job-without-timeout", "--format sarif"),
        "split": (
            "workflows.split:split",
            "--index 0 --total 8 tests/test_*.py",
            "--index 3 --total 4 --times times.json --items tests.txt",
        ),
        "eval": ("workflows.evaluate:evaluate", """"startsWith(ref, 'v')" --contexts '{"ref": "v1"}'"""),
    },
    "Past and current runs": {
        "runs": ("runs.history:runs", "--all --json"),
        "show": ("runs.history:show", "12"),
        "diff": ("runs.diff:diff", "12 15", "15.1 15.2 --json"),
        "logs": ("runs.logs:logs", "--failed", "12 --job test --follow"),
        "artifacts": ("runs.artifacts:artifacts", "12 wheels --to dist"),
        "cancel": ("runs.history:cancel", "12"),
        "rerun": ("runs.rerun:rerun", "--failed"),
        "gc": ("runs.history:gc", "--days 30"),
    },
    "GPUs": {
        "gpus": ("gpus.status:gpus", "--json"),
        "doctor": ("gpus.doctor:doctor", "", "--deep"),
        "quarantine": ("gpus.quarantine:quarantine", "add renderD129 --reason 'its fan rattles'", "release renderD129"),
        "exec": ("gpus.execute:execute", "--gpus 2 -- pytest tests/"),
        "parallel": (
            "gpus.parallel:parallel",
            "--per-gpu 4 -- pytest {} --junitxml=report.xml ::: tests/test_*.py",
            "--gpus 2 --json -- ./tune --size {} ::: 1024 2048 4096",
        ),
        "hook": ("gpus.hook:hook", "install --gpus 2"),
        "fleet": ("gpus.fleet:fleet", "", "drain box-2 --reason 'new driver'", "release box-2 renderD129"),
        "host": ("gpus.host:host", "box-2 quarantine release renderD129"),
        "usage": ("results.usage:usage", "--days 30", "--by runner --json"),
        "rentals": ("gpus.rentals:rentals", "--json"),
    },
    "Results and verdicts": {
        "tests": ("results.tests:tests", "12", "--flakiest"),
        "blame": ("results.blame:blame", "", "--from results.jsonl --json"),
        "bench": ("results.bench:bench", "", "compare main HEAD"),
        "bisect": (
            "results.bisect:bisect",
            "ci.yml --good v1.4 --bad main --job test --test test_gemm",
            "--good HEAD~50 --job bench --benchmark attention",
        ),
        "sweep": ("results.sweep:sweep", "ci.yml --job test --step pytest --repeat 50"),
        "ingest": ("results.ingest:ingest", "junit.xml --machine box-2 --job test"),
        "import": ("results.importing:import_history", "acme/kernels"),
    },
    "The service": {
        "serve": ("service.serve:serve", "", "--config /etc/stoker/stoker.toml"),
        "github-app": (
            "service.github_app:github_app",
            "--runners --org acme",
            "--org acme --url https://ci.example.org",
        ),
        "dispatch": ("service.server_runs:dispatch", "tune.yml --input size=8 --wait"),
        "approve": ("service.server_runs:approve", "12 --commit 3f2a9c1"),
        "events": ("service.events:events", "--repo acme/kernels"),
        "outbox": ("service.outbox:outbox", "--retry"),
        "secret": ("service.secret:secret", "set HF_TOKEN --repo acme/kernels"),
        "token": ("service.token:token", "create me --write", "create kernels-team --repo acme/kernels"),
        "backup": ("service.backup:backup", "stoker.zip"),
        "restore": ("service.backup:restore", "stoker.zip"),
    },
    "Set-up": {"trust": ("setup.trust:trust", "", "--revoke"), "completion": ("setup.completion:completion", "bash")},
}
"""By section and command name: `MODULE:FUNCTION` within `stoker.cli`, then the arguments of each example."""

COMMANDS = {name: entry for section in SECTIONS.values() for name, entry in section.items()}

IN_JOBS = ("split", "parallel")
"""The commands that a job has without installing Stoker. They may import only what `remote_install.bundle` packs."""
