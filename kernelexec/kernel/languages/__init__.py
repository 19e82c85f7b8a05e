"""The languages that cells can be written in. Adding one takes a worker, and an entry in `registry.py`."""

from kernelexec.kernel.languages.language import PYTHON, Language, LanguageSet, Machine, canonical
from kernelexec.kernel.languages.registry import Languages

__all__ = ["PYTHON", "Language", "LanguageSet", "Languages", "Machine", "canonical"]
