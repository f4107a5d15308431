"""A stand-in for GitHub's runner, for tests that need many jobs. It is installed as bin/Runner.Listener.

It takes one job from the stand-in for GitHub, prints the real runner's lines, exits with its codes, writes its
credentials and the job's message where it does, and calls its hooks. Of a job it runs only `run:` steps, with `env:`
and with an `if:` of `always()`, `failure()` or `success()`. It imports little, so that it starts quickly.
"""

import binascii
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time

VERSION = "@VERSION@"
ROOT = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))


def say(text):
    print(f"{time.strftime('%Y-%m-%d %H:%M:%SZ', time.gmtime())}: {text}", flush=True)


def write(path, text=""):
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "w") as file:
        file.write(text)
    return path


def read_lines(path):
    with open(path) as file:
        return file.read().splitlines()


def call(url, method, name, body=b""):
    """Send a request, and return the reply's status and body."""
    _, _, server, path = url.split("/", 3)
    host, port = server.split(":")
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"{method} /{path}{name} HTTP/1.1\r\nHost: {server}\r\nContent-Length: {len(data)}\r\n\r\n"
    with socket.socket() as connection, connection.makefile("rb") as reply:
        connection.connect((host, int(port)))
        connection.sendall(head.encode() + data)
        status = int(reply.readline().split()[1])
        headers = dict(line.strip().split(b": ", 1) for line in iter(reply.readline, b"\r\n"))
        return status, json.loads(reply.read(int(headers[b"Content-Length"])) or "null")


class Job:
    """The hooks and the steps of one job."""

    def __init__(self, url, settings, message):
        self.url, self.steps, github = url, message["light"]["steps"], message["light"]["github"]
        self.result, self.process, self.log, self.paths = "Succeeded", None, b"", []
        work, name = f"{ROOT}/{settings['workFolder']}", github["repository"].split("/")[1]
        self.temp, self.workspace = f"{work}/_temp", f"{work}/{name}/{name}"
        os.makedirs(self.workspace, exist_ok=True)
        event = write(f"{self.temp}/_github_workflow/event.json", json.dumps(github.pop("event")))
        self.env = dict(os.environ) | {f"GITHUB_{key.upper()}": value for key, value in github.items()}
        self.env |= {"CI": "true", "GITHUB_ACTIONS": "true", "GITHUB_EVENT_PATH": event}
        self.env |= {"GITHUB_WORKSPACE": self.workspace, "RUNNER_WORKSPACE": f"{work}/{name}", "RUNNER_OS": "Linux"}
        self.env |= {"RUNNER_NAME": settings["agentName"], "RUNNER_TEMP": self.temp}
        self.env.setdefault("RUNNER_TOOL_CACHE", f"{work}/_tool")

    def stop(self, result):
        self.result = result
        if self.process:
            self.process.terminate()

    def run_script(self, path, env=None):
        """Run a script, and take over what it has added to GITHUB_ENV and GITHUB_PATH."""
        folder, kinds = f"{self.temp}/_runner_file_commands", ("ENV", "PATH", "OUTPUT", "STEP_SUMMARY")
        files = {f"GITHUB_{kind}": write(f"{folder}/{kind.lower()}_{time.monotonic_ns()}") for kind in kinds}
        env = self.env | {name: str(value) for name, value in (env or {}).items()} | files
        env["PATH"] = ":".join([*self.paths, env["PATH"]])
        with open(f"{ROOT}/_diag/step.log", "w+b") as output:  # a pipe would wait for what the step leaves running
            self.process = subprocess.Popen(
                ["bash", "-e", path],
                cwd=self.workspace,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
            status = self.process.wait()
            output.seek(0)
            self.log += output.read()
        if status and self.result == "Succeeded":
            self.log += b"##[error]Process completed with exit code %d.\n" % status
            self.result = "Failed"
        lines = iter(read_lines(files["GITHUB_ENV"]))
        for line in lines:
            name, has_delimiter, delimiter = line.partition("<<")
            if has_delimiter and "=" not in name:
                self.env[name] = "\n".join(iter(lines.__next__, delimiter))
            elif line:
                self.env.update([line.split("=", 1)])
        self.paths[:0] = reversed(read_lines(files["GITHUB_PATH"]))

    def run_hook(self, moment):
        if path := os.environ.get(f"ACTIONS_RUNNER_HOOK_JOB_{moment}"):
            self.run_script(path)

    def run(self):
        self.run_hook("STARTED")
        for number, step in enumerate(self.steps):
            wanted = {"always()": self.result, "failure()": "Failed", "success()": "Succeeded"}
            if wanted[step.get("if", "success()")] == self.result:
                self.run_script(write(f"{self.temp}/step-{number}.sh", step["run"]), step["env"])
        self.run_hook("COMPLETED")

    def watch_for_cancellation(self):
        while True:
            if call(self.url, "GET", f"message?status=Busy&runnerVersion={VERSION}")[0] == 200:
                self.stop("Canceled")


def wait_for_job(url):
    while True:
        status, reply = call(url, "GET", f"message?status=Online&runnerVersion={VERSION}")
        if status >= 400:
            print(f"An error occurred: {reply['errorMessage']}", file=sys.stderr)
            has_own_code = "ACTIONS_RUNNER_RETURN_VERSION_DEPRECATED_EXIT_CODE" in os.environ and VERSION >= "2.333"
            sys.exit(7 if has_own_code and reply["errorKind"] == "RunnerVersionTooOld" else 1)
        if status == 200:
            wanted = {"jobMessageId": json.loads(reply["body"])["runner_request_id"]}
            status, message = call(url, "POST", "acquirejob?light=1", wanted)
            if status == 200:
                return message


def main():
    if sys.argv[1:] == ["--version"]:
        return print(VERSION)
    files = json.loads(binascii.a2b_base64(os.environ.pop("ACTIONS_RUNNER_INPUT_JITCONFIG")))
    paths = {name: write(f"{ROOT}/{name}", binascii.a2b_base64(text).decode()) for name, text in files.items()}
    settings = json.loads(read_lines(paths[".runner"])[0])
    url, started = settings["serverUrlV2"], time.strftime("%Y%m%d-%H%M%S", time.gmtime())
    write(f"{ROOT}/_diag/Runner_{started}-utc.log", f"Version: {VERSION}\n")
    signal.signal(signal.SIGINT, lambda *_: sys.exit(0))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    if call(url, "POST", "token")[0] != 200:
        sys.exit("Failed to create a session. The runner registration has been deleted from the server.")
    call(url, "POST", "session")
    print(f"\n√ Connected to GitHub\n\nCurrent runner version: '{VERSION}'")
    say("Listening for Jobs")
    message = wait_for_job(url)
    job, name = Job(url, settings, message), message["jobDisplayName"]
    say(f"Running job: {name}")
    shown = json.dumps({key: value for key, value in message.items() if key not in ("light", "variables")}, indent=2)
    now = time.strftime("%Y-%m-%d %H:%M:%SZ", time.gmtime())
    write(
        f"{ROOT}/_diag/Worker_{started}-utc.log", f"[{now} INFO Worker] Job message:\n {shown}\n[{now} INFO Worker]\n"
    )
    threading.Thread(target=job.watch_for_cancellation, daemon=True).start()
    try:
        job.run()
    except SystemExit:  # a signal, after which the real runner skips the completed hook too
        job.stop("Failed")
        raise
    finally:
        call(url, "PUT", "log", job.log)
        call(url, "POST", "completejob", {"conclusion": job.result.lower()})
        say(f"Job {name} completed with result: {job.result}")
    for name in files:
        os.unlink(paths[name])
    return None


if __name__ == "__main__":
    main()
