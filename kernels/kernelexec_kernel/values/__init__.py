"""The data-only form in which values cross between the host and a kernel.

Limits: 200 levels of nesting (an array or a frame uses a few itself). In a key, set member, label, range or
Fraction, an integer has at most 65,536 bits and a tuple or frozenset above 1 MB appears once. With `allow_pickle`,
a value past these limits travels whole as a pickle, as does one with a cycle.
"""

from .digests import digest
from .kinds import DecodeError, EncodeError
from .reading import load
from .writing import dump

__all__ = ["DecodeError", "EncodeError", "digest", "dump", "load"]
