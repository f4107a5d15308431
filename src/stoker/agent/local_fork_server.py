"""Forks the agents of this machine's jobs under `serve`. Its standard input is the connection to the engine."""

import os
import socket

from stoker.agent.process import run_listening
from stoker.supervisor.fork_server import serve


def main() -> None:
    control = socket.socket(fileno=os.dup(0))
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    serve(control, "stoker-agent", run_listening)
