"""Images."""

from splitaudit_core.data.images.pixels import normalise

__all__ = ["normalise"]
