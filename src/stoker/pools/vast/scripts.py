"""The shell scripts that run on a rental. They need nothing but a POSIX shell."""

import shlex

from stoker.remote_install import bundle

FOLDER = "~/.stoker-rental"
_FOLDER = '"${HOME:-/root}/.stoker-rental"'
PRELUDE = f". {_FOLDER}/environment; "
"""A login lacks the image's variables, such as the PATH that leads to its compilers."""

# The key is the instance's own, and can do no more than stop or destroy it. With a deadline on file the rental has a
# job, and then it is also destroyed once that job's agent has gone.
_WATCHDOG = """
cd {folder} || exit
[ -n "$CONTAINER_API_KEY" ] || . /etc/environment
: "${{CONTAINER_API_KEY:?}}" "${{CONTAINER_ID:?}}"
(unset CONTAINER_API_KEY JUPYTER_TOKEN OLDPWD PWD; export -p) > environment
echo $$ > watchdog
echo {proof} > proof
idle=0
while [ "$(date +%s)" -lt "$(cat deadline 2>/dev/null || echo {boot_by})" ] && [ $idle -lt {linger} ]; do
    sleep 1
    if [ -e deadline ] && [ -z "$(ls agents 2>/dev/null)" ]; then idle=$((idle + 1)); else idle=0; fi
done
export url={url}/api/v0/instances/$CONTAINER_ID/ bearer="Bearer $CONTAINER_API_KEY"
while :; do
    curl -fsS -m 30 -X DELETE -H "Authorization: $bearer" "$url" ||
    wget -qO- -T 30 -t 1 --method=DELETE --header="Authorization: $bearer" "$url" ||
    python3 -c 'import os, urllib.request as r; e = os.environ
r.urlopen(r.Request(e["url"], headers={{"Authorization": e["bearer"]}}, method="DELETE"), timeout=30)'
    sleep 5
done
"""
_AUTHORIZE = 'mkdir -p "${{HOME:-/root}}/.ssh"; printf "\\n%s\\n" {key} >> "${{HOME:-/root}}/.ssh/authorized_keys"\n'
_INSTALL_TOOLS = """
has_python() ( {probe} )
if ! {{ has_python && command -v git; }} >/dev/null 2>&1 && command -v apt-get >/dev/null; then
    export DEBIAN_FRONTEND=noninteractive
    apt-get update -qq && apt-get install -qq --no-install-recommends ca-certificates git python3
    has_python 2>/dev/null || apt-get install -qq --no-install-recommends python3.11
fi >/dev/null
has_python
"""


def onstart(url: str, proof: str, boot_by: float, linger: float, public_key: str = "") -> str:
    """Return the script that starts the watchdog as the instance boots. It is the only way to give a VM a key."""
    values = {"url": shlex.quote(url), "proof": proof, "boot_by": int(boot_by), "linger": max(2, int(linger))}
    watchdog = shlex.quote(_WATCHDOG.format(folder=_FOLDER, **values))
    authorize = _AUTHORIZE.format(key=shlex.quote(public_key)) if public_key else ""
    return f"#!/bin/sh\n{authorize}mkdir -p {_FOLDER}\nnohup sh -c {watchdog} </dev/null >/dev/null 2>&1 &\n"


def show_proof() -> str:
    """Return a script that prints the proof, but only if the watchdog is running."""
    return f'kill -0 "$(cat {_FOLDER}/watchdog)" && cat {_FOLDER}/proof; true'


def prepare(setup: str, python: str) -> str:
    """Return a script that runs the pool's `setup`, and installs Python and git if they are missing."""
    own = f"sh -ec {shlex.quote(setup)} >&2 || exit 1" if setup else ""
    return f"{PRELUDE}{own}{_INSTALL_TOOLS.format(probe=bundle.python_command('', python))}"


def set_deadline(seconds: float) -> str:
    """Return a script that sets the watchdog's deadline by the instance's own clock, which may differ from ours."""
    return f"cd {_FOLDER} && echo $(($(date +%s) + {int(seconds)})) > draft && mv draft deadline"
