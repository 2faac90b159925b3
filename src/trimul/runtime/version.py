"""trimul's own version."""

import functools
import importlib.metadata


@functools.cache
def installed_version() -> str | None:
    """None for a source folder that was only put on the path."""
    try:
        return importlib.metadata.version("trimul")
    except importlib.metadata.PackageNotFoundError:
        return None
