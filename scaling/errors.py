"""The failures that a user can act on, each shown as one message with no traceback."""


class UsageError(Exception):
    """Bad usage or input (exit status 2). The message names the cause and the remedy."""


class RunError(Exception):
    """A run started and its outcome cannot be trusted (exit status 1)."""
