"""The errors that users are expected to meet."""


class CapkitError(Exception):
    """A failure whose message names the cause and the fix. The command line prints it without a traceback."""


class PhotoError(CapkitError):
    """One photo cannot be read. Work on the others can go on."""


class UnavailableError(CapkitError):
    """A runtime, device or precision cannot work on this machine."""
