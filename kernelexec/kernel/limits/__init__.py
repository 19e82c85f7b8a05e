"""The limits that the host enforces by watching a kernel from outside: memory, processes and disk."""
