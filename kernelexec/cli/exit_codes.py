"""The command's own exit codes. A failing cell supplies its own."""

NO_SANDBOX = NOT_RERUN = 1
CANNOT_RUN = 2
INTERRUPTED = 130
CLOSED_PIPE = 141


def for_shell(code: int) -> int:
    """Returns an exit code for the shell, which keeps only the low byte and would make a success of `sys.exit(256)`."""
    return code and (code % 256 or 1)
