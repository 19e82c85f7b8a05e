"""`python -m kernelexec`."""

import os
import sys

if __name__ == "__main__":
    # `-m` puts the current directory first, where a cell could write a module that this process has yet to import.
    if not sys.flags.safe_path and sys.path[0] == os.getcwd():
        del sys.path[0]
    from kernelexec.cli import main

    sys.exit(main())
