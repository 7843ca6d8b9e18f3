"""The two kinds of failure that users see as a message instead of a traceback."""


class InputError(Exception):
    """A bad config, file or argument. The command exits with status 2."""


class RunError(Exception):
    """A run that started and could not finish. The command exits with status 1."""
