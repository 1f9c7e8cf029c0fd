"""What can be wrong with a saved index. Bad arguments raise ValueError or TypeError."""


class StorageError(OSError):
    """A saved index cannot be opened or saved."""


class NotAnIndexError(StorageError):
    """The path holds something else."""


class DamagedIndexError(StorageError):
    """A file of the index is missing, cut short or altered."""


class NewerFormatError(StorageError):
    """A later release saved the index."""


class ConflictError(StorageError):
    """Someone else has saved the index since it was opened here."""
