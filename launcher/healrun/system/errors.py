"""The error that is shown to the user as one line."""


class UsageError(Exception):
    """The command cannot be run as given. The message is one line for the user."""
