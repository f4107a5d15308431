"""The commands: where each is defined, under which heading `--help` lists it, and examples of its use."""

SECTIONS: dict[str, dict[str, tuple[str, ...]]] = {
    "Workflows": {
        "run": (
            "run:run",
            "",
            "ci.yml --job test --matrix python=3.12 --shell-on-failure",
            "--event pull_request --secret HF_TOKEN",
            "nightly.yml --on lab",
        ),
        "plan": ("plan:plan", "", "--event pull_request --base main --json"),
        "check": ("check:check", "", "nightly.yml --ignore gpu-job-without-timeout", "--format sarif"),
        "eval": ("evaluate:evaluate", """"startsWith(ref, 'v')" --contexts '{"ref": "v1"}'"""),
    },
    "Past and current runs": {
        "runs": ("history:runs", "--all --json"),
        "show": ("history:show", "12"),
        "logs": ("logs:logs", "--failed", "12 --job test --follow"),
        "artifacts": ("artifacts:artifacts", "12 wheels --to dist"),
        "cancel": ("history:cancel", "12"),
        "rerun": ("rerun:rerun", "--failed"),
        "gc": ("history:gc", "--days 30"),
    },
    "GPUs": {
        "gpus": ("gpus:gpus", "--json"),
        "doctor": ("doctor:doctor", "", "--deep"),
        "quarantine": ("quarantine:quarantine", "add renderD129 --reason 'its fan rattles'", "release renderD129"),
        "exec": ("execute:execute", "--gpus 2 -- pytest tests/"),
        "hook": ("hook:hook", "install --gpus 2"),
        "host": ("host:host", "box-2 quarantine release renderD129"),
        "rentals": ("rentals:rentals", "--json"),
    },
    "Results and verdicts": {
        "tests": ("tests:tests", "12", "--flakiest"),
        "blame": ("blame:blame", "", "--from results.jsonl --json"),
        "bench": ("bench:bench", "", "compare main HEAD"),
        "sweep": ("sweep:sweep", "ci.yml --job test --step pytest --repeat 50"),
        "ingest": ("ingest:ingest", "junit.xml --machine box-2 --job test"),
        "import": ("importing:import_history", "acme/kernels"),
    },
    "The service": {
        "serve": ("serve:serve", "", "--config /etc/stoker/stoker.toml"),
        "dispatch": ("dispatch:dispatch", "tune.yml --input size=8 --wait"),
        "approve": ("approve:approve", "12 --commit 3f2a9c1"),
        "events": ("events:events", "--repo acme/kernels"),
        "outbox": ("outbox:outbox", "--retry"),
        "secret": ("secret:secret", "set HF_TOKEN --repo acme/kernels"),
        "token": ("token:token", "create me --write"),
        "backup": ("backup:backup", "stoker.zip"),
        "restore": ("backup:restore", "stoker.zip"),
    },
    "Set-up": {"trust": ("trust:trust", "", "--revoke"), "completion": ("completion:completion", "bash")},
}
"""`MODULE:FUNCTION`, and then the arguments of each example."""

COMMANDS = {name: entry for section in SECTIONS.values() for name, entry in section.items()}
