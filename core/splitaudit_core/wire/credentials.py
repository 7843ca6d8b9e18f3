"""How the two ends know each other: the server by a certificate made for its run, and each client by a token."""

import hashlib
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from splitaudit_core.errors import InputError

CERTIFICATE = "server.crt"
PRIVATE_KEY = "server.key"
# A client trusts its own run's certificate and no other, so the server may live at any address.
SERVER_NAME = "splitaudit-server"
VALIDITY = timedelta(days=3650)  # On either side of today, as hosts' clocks may differ.


def issue_certificate() -> tuple[bytes, bytes]:
    """A new private key and its self-signed certificate, as PEM."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, SERVER_NAME)])
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - VALIDITY)
        .not_valid_after(now + VALIDITY)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(SERVER_NAME)]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return secret, certificate.public_bytes(pem)


def read_credential(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(
            f"TLS needs {path}: {error.strerror}. Copy the whole folder that `prepare` wrote, or pass --insecure"
        ) from None


def trusted_certificate(folder: Path, *, insecure: bool = False) -> bytes | None:
    return None if insecure else read_credential(folder / CERTIFICATE)


def token_digest(token: str) -> str:
    """What the server keeps in place of a client's token."""
    return hashlib.sha256(token.encode()).hexdigest()
