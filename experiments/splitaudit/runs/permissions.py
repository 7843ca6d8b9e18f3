"""The folder that a command writes to."""

import os
from pathlib import Path

from splitaudit_core.errors import InputError

OWNER_ONLY = 0o700


def make_private(folder: Path) -> None:
    """Create it if need be. It will hold the victim's weights, test images and reconstructions of training images."""
    try:
        folder.mkdir(OWNER_ONLY, parents=True, exist_ok=True)
        require_writable(folder)
        if folder.stat().st_mode & 0o077:
            folder.chmod(OWNER_ONLY)
    except OSError as error:
        raise InputError(f"cannot write to {folder}, and keep it from other users: {error.strerror}") from None


def require_writable(folder: Path) -> None:
    if folder.exists() and not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"cannot write to {folder}: it is read-only")
