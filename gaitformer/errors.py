"""The errors that the command line reports in a line or two, with no traceback."""


class GaitFormerError(Exception):
    """Something that the user can act on. The message names the cause."""


class InputError(GaitFormerError, ValueError):
    """A setting, file or folder cannot be used."""


class TrainingError(GaitFormerError, RuntimeError):
    """Training cannot give a right result, and has stopped."""


class NotFinite(TrainingError):
    """A loss or a weight has become NaN or infinite."""


class Stopped(GaitFormerError):
    """A signal has ended training, after a save."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.status = 128 + signal_number
