"""The errors that knnmt raises for a user's mistake. The command line prints them as one line."""


class KnnmtError(Exception):
    """Something the user can put right; the message names the cause and the way out."""


class InputError(KnnmtError, ValueError):
    """Text, a file or an option that cannot be used as given."""


class ModelError(KnnmtError):
    """A model that cannot be found or loaded, or that lacks the languages asked for."""


class StoreError(KnnmtError):
    """A store that is missing, damaged, in the way, or built with another model."""


class DeviceError(KnnmtError, RuntimeError):
    """A device that is absent, unsupported or out of memory."""
