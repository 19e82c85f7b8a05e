"""What runs in a container besides the kernel itself. Nothing is imported here: the interpreter may be too old."""
