"""The languages that cells can be written in. Adding one takes a worker, and an entry in `registry.py`."""

from kernelexec.languages.language import PYTHON, Language, Machine, canonical
from kernelexec.languages.registry import Languages

__all__ = ["PYTHON", "Language", "Languages", "Machine", "canonical"]
