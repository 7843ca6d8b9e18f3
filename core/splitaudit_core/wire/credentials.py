"""How the two ends know each other: the server by a certificate made for its run, and each client by a token."""

import hashlib
from pathlib import Path

from splitaudit_core.errors import InputError

CERTIFICATE = "server.crt"
PRIVATE_KEY = "server.key"
# A client trusts its own run's certificate and no other, so the server may live at any address.
SERVER_NAME = "splitaudit-server"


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
