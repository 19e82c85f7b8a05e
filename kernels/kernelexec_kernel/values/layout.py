"""The file: a signature, the large buffers in order of use, the tree of tagged values, and the tree's size."""

from __future__ import annotations

import struct

SIGNATURE = b"KXV\x01"
NONE, TRUE, FALSE, INT, FLOAT, SHORT_STR, BIG_INT, STR, BYTES, RAW, REFERENCE, NODE, PICKLE = b"NTFifsISBRrnp"
LIST, TUPLE, SET, FROZENSET, DICT, PACKED, ITEMS = b"ltezd#*"
CONTAINER_TAGS: dict[type, int] = {list: LIST, tuple: TUPLE, set: SET, frozenset: FROZENSET, dict: DICT}
TAGGED_INT, TAGGED_FLOAT, SIZE = struct.Struct("<Bq"), struct.Struct("<Bd"), struct.Struct("<Q")
MAX_KEY_INT_BYTES = 65_536 // 8 + 1
# Where references to earlier values may stand: here and below, only below, or nowhere.
SHARED, ARGUMENT, UNSHARED = range(3)
