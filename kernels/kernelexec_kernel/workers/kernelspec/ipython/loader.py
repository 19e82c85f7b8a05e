"""Run by path inside an ipykernel, whose interpreter need not have this package installed."""

import importlib.util
import sys
from pathlib import Path

if __name__ == "__main__":
    spec = importlib.util.spec_from_file_location("kernelexec_kernel", Path(__file__).parents[3] / "__init__.py")
    assert spec is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    from kernelexec_kernel.workers.kernelspec.ipython import extension

    extension.install()
