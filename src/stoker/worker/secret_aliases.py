"""Keeps secrets out of the names that the store holds: those of artifacts, and the keys of caches.

A secret in such a name is replaced by an alias on its way to the engine, and put back in the engine's answers. Every
job that knows the secret gets the same alias, so the name still finds its artifact or its cache.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import msgspec
from msgspec.structs import replace

from stoker.masking.masker import Masker
from stoker.masking.secret_forms import encode
from stoker.protocol import job_api
from stoker.protocol.spec import JobSpec, Payload

_PREFIX = "masked-"
_ROUNDS = 20_000
"""Slows down attempts to guess a password from its alias."""


class SecretAliases:
    """Replaces secrets in the names of job API requests with aliases, and restores them in the replies."""

    def __init__(self, masker: Masker, spec: Payload) -> None:
        self._masker = masker
        self._spec = spec
        self._aliases: dict[bytes, bytes] = {}

    @cached_property
    def _public(self) -> bytes:
        """The text of the job's definition and contexts.

        A secret that also appears there, such as the owner's name, is stored anyway. It gets no alias, since a job that
        does not know it as a secret may well use the same name.
        """
        if not isinstance(self._spec, JobSpec):
            return b""
        return msgspec.json.encode((self._spec.job, self._spec.workflow_env, self._spec.contexts))

    def _alias(self, secret: bytes) -> bytes:
        if secret not in self._aliases:
            import hashlib

            salt = encode(self._spec.repository.lower())
            digest = hashlib.pbkdf2_hmac("sha256", secret, salt, _ROUNDS).hex()
            self._aliases[secret] = f"{_PREFIX}{len(secret)}-{digest[:12]}".encode()
        return self._aliases[secret]

    def _hide(self, name: str) -> str:
        hidden = self._masker.replace(
            encode(name), lambda found: found if found in self._public else self._alias(found)
        )
        return hidden.decode(errors="surrogateescape")

    def _reveal(self, name: str) -> str:
        if _PREFIX not in name:
            return name
        data = encode(name)
        for form in (*self._aliases, *self._masker.forms):
            if f"{_PREFIX}{len(form)}-".encode() in data:
                data = data.replace(self._alias(form), form)
        return data.decode(errors="surrogateescape")

    def call(self, request: job_api.JobApiRequest, send: Callable[[job_api.JobApiRequest], Any]) -> Any:
        """Make a job API call with the secrets in its names hidden, and return the reply with them restored."""
        match request:
            case job_api.CheckArtifact():
                return self._reveal(send(replace(request, name=self._hide(request.name))))
            case job_api.SaveArtifact():
                artifact = send(replace(request, name=self._hide(request.name)))
                return replace(artifact, name=self._reveal(artifact.name))
            case job_api.ListArtifacts():
                return [replace(artifact, name=self._reveal(artifact.name)) for artifact in send(request)]
            case job_api.FindCache():
                hit = send(replace(request, keys=tuple(map(self._hide, request.keys))))
                return hit and replace(hit, key=self._reveal(hit.key))
            case job_api.CheckCache() | job_api.SaveCache():
                return send(replace(request, key=self._hide(request.key)))
        return send(request)
