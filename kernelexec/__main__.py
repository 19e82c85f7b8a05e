"""`python -m kernelexec`."""

import sys

from kernelexec.cli import main

if __name__ == "__main__":
    sys.exit(main())
