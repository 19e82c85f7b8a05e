"""What became of taking files back, for a result's notices."""

from collections import defaultdict
from dataclasses import dataclass, field

from kernelexec.workspace.names import quote_all

_MAX_REASONS = 5
_MAX_NAMES = 10


@dataclass
class RestoreOutcome:
    """The paths that have changed, and why others could not, as a cell would write them."""

    changed: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)

    @property
    def notices(self) -> list[str]:
        by_reason = defaultdict(list)
        for path, why in sorted(self.failures.items()):
            by_reason[why].append(path)
        notices = []
        for why, paths in list(by_reason.items())[:_MAX_REASONS]:
            notices.append(f"Could not restore {quote_all(paths, _MAX_NAMES)} ({why}).")
        if others := sum(map(len, list(by_reason.values())[_MAX_REASONS:])):
            notices.append(f"Could not restore {others:,} more paths, for other reasons.")
        return notices
