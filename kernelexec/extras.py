"""Optional dependencies."""

import contextlib
from collections.abc import Iterator

from kernelexec.errors import MissingExtraError


@contextlib.contextmanager
def requiring(extra: str, package: str) -> Iterator[None]:
    """Goes around the imports of an extra, and says how to install it if they fail."""
    try:
        yield
    except ImportError as error:
        raise MissingExtraError(
            f"This needs {package}, which could not be imported ({error}). Install it with: pip install '{package}', "
            f"or in a clone of kernelexec: pip install '.[{extra}]'"
        ) from error
