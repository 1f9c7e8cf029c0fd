"""Users' files, in and out."""

from hashindex.formats.reading import Source, is_files, read_column, read_vectors

__all__ = ["Source", "is_files", "read_column", "read_vectors"]
