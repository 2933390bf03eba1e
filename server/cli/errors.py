"""The error of a command that cannot go on."""


class CommandError(Exception):
    """The message is one line that names the cause. It is printed with no traceback."""


class UsageError(CommandError):
    """A flag, an env var or a config file is wrong."""
