"""The errors that reach a user as a message, without a traceback."""


class InputError(ValueError):
    """A config, file or argument cannot be used. Commands exit with status 2."""


class RunError(RuntimeError):
    """A run failed for a cause that the message explains. Commands exit with status 1."""
