"""A stand-in for Vast.ai on loopback. Each rental is a real sshd, beside which its `onstart` script really runs.

It bills by the second, can make any call fail, and has a clock that a test can put forward, which the rentals share.
"""

import json
import operator
import os
import re
import subprocess
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from http.server import ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from support.hosts import amd_host
from support.http_handler import StandInHandler
from support.sshd import PATH, Sshd, free_port

KEY = "0f" * 32
ROUTES = {
    "search": ("POST", r"/api/v0/bundles/"),
    "create": ("PUT", r"/api/v0/asks/(\d+)/"),
    "list": ("GET", r"/api/v1/instances/"),
    "show": ("GET", r"/api/v0/instances/(\d+)/"),
    "attach": ("POST", r"/api/v0/instances/(\d+)/ssh/"),
    "destroy": ("DELETE", r"/api/v0/instances/(\d+)/"),
}
# Whether the call takes effect, and the reply. With no status, the connection is closed.
FAULTS = {
    "error": (False, 500, b'{"success": false}'),
    "busy": (False, 429, b"API requests too frequent"),
    "dropped": (False, None, b""),
    "done, then a time-out": (True, 504, b"<html>Gateway Time-out</html>"),
    "done, then dropped": (True, None, b""),
    "done, then garbled": (True, 200, b'{"success": tr'),
}
OPERATORS = {"eq": operator.eq, "neq": operator.ne, "gt": operator.gt, "gte": operator.ge, "lt": operator.lt}
OPERATORS |= {"lte": operator.le, "in": lambda a, b: a in b, "notin": lambda a, b: a not in b}
OFFER = {"gpu_name": "Instinct MI210", "gpu_arch": "amd", "num_gpus": 1, "gpu_ram": 65536, "compute_cap": 0}
OFFER |= {"cuda_max_good": 0, "reliability": 0.99, "verified": True, "external": False, "vms_enabled": False}
OFFER |= {"cpu_arch": "amd64", "disk_space": 500, "duration": 10**7, "inet_down_cost": 0.005, "inet_up_cost": 0.005}
NOT_FOUND = 404, {"success": False, "error": "not_found", "msg": "Instance not found"}


@dataclass
class Instance:
    id: int
    offer: dict
    body: dict
    created_at: float
    key: str = field(default_factory=lambda: os.urandom(16).hex())
    status: str = "loading"
    sshd: Sshd | None = None
    destroyed_at: float | None = None
    destroyed_by: str = ""


class Vast:
    def __init__(self, top, versions=None, path=PATH):
        self.top, self.versions, self.path = top, versions, path
        self.offers, self.instances, self.calls, self.bodies = [], [], [], []
        self.fault = lambda kind, number: None
        """Returns the name of a fault, or a status and a body, for the call of that kind and number."""
        self.after = lambda kind, number: None
        """Runs between a call's effect and its reply."""
        self.lock, self._counts = threading.RLock(), Counter()
        top.mkdir()
        self._ahead = 0
        self.advance(0)
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), type("Handler", (_Handler,), {"vast": self}))
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def offer(self, price=0.4, **more):
        """Add an offer. Extra fields: the real `gpus`, `env`, the status it `ends_as`, and the price it `charges`."""
        number = len(self.offers) + 1
        self.offers.append(OFFER | {"id": 100 + number, "machine_id": number, "dph_total": price} | more)
        return self.offers[-1]

    def now(self):
        return time.time() + self._ahead

    def advance(self, seconds):
        self._ahead += int(seconds)
        (self.top / "draft").write_text(str(self._ahead))
        (self.top / "draft").replace(self.top / "ahead")

    @property
    def live(self):
        return [instance for instance in self.instances if instance.destroyed_at is None]

    @property
    def bill(self):
        hours = (((instance.destroyed_at or self.now()) - instance.created_at) / 3600 for instance in self.instances)
        return sum(self._price(instance) * used for instance, used in zip(self.instances, hours, strict=True))

    @property
    def most_at_once(self):
        spans = [(instance.created_at, instance.destroyed_at or self.now()) for instance in self.instances]
        return max((sum(a <= start < b for a, b in spans) for start, _ in spans), default=0)

    def _price(self, instance):
        return instance.offer.get("charges", instance.offer["dph_total"])

    def _is_free(self, offer):
        return all(instance.offer is not offer for instance in self.live)

    def _find(self, number):
        return next((instance for instance in self.live if instance.id == int(number)), None)

    def search(self, body):
        found = [offer | {"rentable": self._is_free(offer), "rented": False} for offer in self.offers]
        for name in body.keys() - {"order", "type", "limit", "allocated_storage"}:
            for op, value in body[name].items():
                is_number = isinstance(value, str) and not isinstance(OFFER.get(name), str)  # as the SDK sends them
                found = [offer for offer in found if OPERATORS[op](offer[name], float(value) if is_number else value)]
        for name, direction in reversed(body["order"]):
            found.sort(key=lambda offer: offer.get(name, 0), reverse=direction == "desc")
        return 200, {"offers": found[: min(64, body.get("limit", 64))]}

    def create(self, body, number):
        offer = next((listed for listed in self.offers if listed["id"] == int(number)), None)
        if not offer or offer.get("taken"):  # one that is in use is rented again, which is the worst that might be
            return 410, {"success": False, "error": "no_such_ask", "msg": "no_such_ask Instance type is not available"}
        if not body.get("image") or len(body.get("onstart") or "") > 4048:
            return 400, {"success": False, "error": "invalid_args"}
        self.instances.append(instance := Instance(9000 + len(self.instances), offer, body, self.now()))
        if "ssh" in body.get("runtype", ""):
            self._boot(instance)
        return 200, {"success": True, "new_contract": instance.id, "instance_api_key": instance.key}

    def _boot(self, instance):
        offer = instance.offer
        sshd = instance.sshd = Sshd(self.top / str(instance.id), offer.get("env"), path=self.path)
        if self.versions:
            (sshd.home / ".stoker-rental").mkdir()
            (sshd.home / ".stoker-rental/versions").symlink_to(self.versions)
        if gpus := offer.get("gpus", offer["num_gpus"]):
            amd_host(sshd.host, gpus, serial=0x100 * offer["machine_id"])
        clock = f'[ "$1" = +%s ] || exec /bin/date "$@"\necho $(($(/bin/date +%s) + $(cat {self.top}/ahead)))'
        (sshd.bin / "date").write_text(f"#!/bin/sh\n{clock}\n")
        (sshd.bin / "date").chmod(0o755)
        own = {"CONTAINER_ID": str(instance.id), "CONTAINER_API_KEY": instance.key, "IMAGE": instance.body["image"]}
        script = "" if offer.get("skips_onstart") else instance.body.get("onstart") or ""
        subprocess.run(["bash", "-c", script], env=sshd.env | own, cwd=sshd.home, check=True)

    def _row(self, instance):
        """Return an instance as the API shows it. The first time, it is still loading."""
        status, instance.status = instance.status, instance.offer.get("ends_as", "running")
        row = {"id": instance.id, "label": instance.body.get("label"), "actual_status": status, "status_msg": None}
        row |= {"dph_total": self._price(instance), "start_date": instance.created_at, "extra_env": []}
        if instance.sshd and status == "running":
            direct = free_port() if instance.offer.get("proxy_only") else instance.sshd.port
            row |= {"public_ipaddr": "127.0.0.1\n", "ports": {"22/tcp": [{"HostPort": str(direct)}]}}
            row |= {"ssh_host": "127.0.0.1", "ssh_port": instance.sshd.port}
        return row

    def list(self, query):
        later = [instance for instance in self.live if instance.id > int(query.get("after_token", 0))]
        page = later[: min(25, int(query["limit"]))]
        token = str(page[-1].id) if len(page) < len(later) else None
        return 200, {"instances": list(map(self._row, page)), "next_token": token, "total_instances": len(self.live)}

    def show(self, _, number):
        return 200, {"instances": (instance := self._find(number)) and self._row(instance)}

    def attach(self, body, number):
        if not (instance := self._find(number)):
            return NOT_FOUND
        if "vastai/kvm" in instance.body["image"]:
            return 400, {"success": False, "msg": "the keys of a VM cannot be changed"}
        with (instance.sshd.top / "authorized").open("a") as file:
            file.write(f"{body['ssh_key']}\n")
        return 200, {"success": True, "msg": "SSH key added"}

    def destroy(self, _, number, by="account"):
        with self.lock:
            if not (instance := self._find(number)):
                return NOT_FOUND
            if instance.sshd:
                instance.sshd.stop()
            instance.destroyed_at, instance.destroyed_by = self.now(), by
        return 200, {"success": True, "msg": "Instance destroyed"}

    def answer(self, method, target, token, raw):
        """Return a status and a body. With no status, the connection is to be closed."""
        url = urlsplit(target)
        routes = ((kind, re.fullmatch(path, url.path)) for kind, (verb, path) in ROUTES.items() if verb == method)
        kind, match = next(((kind, match) for kind, match in routes if match), (None, None))
        with self.lock:
            if kind == "destroy" and (instance := self._find(match[1])) and token == instance.key:
                return self.destroy({}, instance.id, by="watchdog")
            if not kind or token != KEY:
                return (
                    (401, {"success": False, "error": "auth_error", "msg": "Invalid user key"}) if kind else NOT_FOUND
                )
            self._counts[kind] += 1
            self.calls.append((kind, number := self._counts[kind]))
            self.bodies.append(raw)
            fault = self.fault(kind, number)
            takes_effect, *reply = FAULTS[fault] if isinstance(fault, str) else (not fault, *(fault or ()))
            if takes_effect:
                true_reply = getattr(self, kind)(json.loads(raw or "{}") or dict(parse_qsl(url.query)), *match.groups())
        self.after(kind, number)
        return reply or true_reply

    def close(self):
        self._server.shutdown()
        self._server.server_close()
        for instance in self.live:
            self.destroy({}, instance.id, by="the end of the test")


class _Handler(StandInHandler):
    def respond(self, body):
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        status, reply = self.vast.answer(self.command, self.path, token, body)
        data = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        if status:
            self.send_response(status)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)
