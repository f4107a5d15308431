"""The certificate by which agents recognise their engine. They are given its fingerprint, so it is self-signed."""

import datetime
import ssl
import tempfile
from contextlib import suppress
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from stoker.errors import MachineError


def _generate() -> bytes:
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=stoker")
    lifetime = datetime.datetime(2020, 1, 1), datetime.datetime(9999, 1, 1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *lifetime)
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return builder.sign(key, hashes.SHA256()).public_bytes(pem) + private


def load(home: Path) -> tuple[ssl.SSLContext, str]:
    """Return a TLS context and the fingerprint. The certificate is kept, since agents outlive an engine's restart."""
    path = home / "engine.pem"
    if not path.exists():
        with tempfile.NamedTemporaryFile(dir=home, buffering=0) as draft, suppress(FileExistsError):
            draft.write(_generate())
            path.hardlink_to(draft.name)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    try:
        context.load_cert_chain(path)
        return context, x509.load_pem_x509_certificate(path.read_bytes()).fingerprint(hashes.SHA256()).hex()
    except ValueError:
        raise MachineError(f"{path} is damaged", "remove it, and a new one is made") from None
