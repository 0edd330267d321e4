"""The errors that the command line reports in a line or two, with no traceback."""


class GaitFormerError(Exception):
    """Something that the user can act on. The message names the cause."""


class InputError(GaitFormerError, ValueError):
    """A setting, file or folder cannot be used."""


class TrainingError(GaitFormerError, RuntimeError):
    """Training cannot give a right result, and has stopped."""
