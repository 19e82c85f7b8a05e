"""The account of what a save or a load could not carry over."""

from __future__ import annotations

from dataclasses import dataclass, field

from kernelexec_kernel.wire import Message

FATAL = "saving it crashed or hung the kernel"
STALLED = "saving it made no progress"

_MOST_REPORTED = 1_000
_MOST_DIFFERENCES = 20
_LONGEST_TEXT = 200


class ChangedError(Exception):
    """A setting has come back, but not exactly as it was. The message is the notice."""


@dataclass
class Losses:
    unsaved: dict[str, str] = field(default_factory=dict)
    """This has each variable or setting that is left out, with the reason."""
    differences: list[str] = field(default_factory=list)
    """These sentences name the values that come back, but not exactly as they were."""

    def report(self) -> Message:
        """Returns the fields of a reply that tell the host."""
        listed = list(self.unsaved.items())[:_MOST_REPORTED]
        return {
            "unsaved": [
                {
                    "name": name[:_LONGEST_TEXT],
                    "reason": why[:_LONGEST_TEXT],
                    "is_fault": why.startswith((FATAL, STALLED)),
                }
                for name, why in listed
            ],
            "notices": [each[: 2 * _LONGEST_TEXT] for each in dict.fromkeys(self.differences)][:_MOST_DIFFERENCES],
        }


def explain(error: BaseException) -> str:
    """Returns a short text for an error, whose own `__str__` may fail."""
    try:
        return (str(error) or type(error).__name__)[:_LONGEST_TEXT]
    except Exception:
        return type(error).__name__
