"""What each of a session's values and files was made from. Only `record.py` does I/O.

A cell too many is harmless, and a cell too few is a wrong answer. So scripts and reruns follow all that a cell may have
used, and only the warnings of stale values keep to what is sure.
"""
