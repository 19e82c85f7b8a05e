"""What a session's next result has to tell, gathered as it happens."""

from kernelexec.backends.execution import Execution
from kernelexec.models.results import State

THIS_CELL = "this cell"
_MOST_NOTICES = 50


def carried_over(notices: list[str], cell: int) -> list[str]:
    """Returns a cell's notices, as a later result gives them."""
    return [each.replace(THIS_CELL, f"cell {cell}") for each in notices]


class Report:
    """Collects the notices and the `state` for a session's next result."""

    def __init__(self) -> None:
        self.notices: list[str] = []
        self.state: State = "kept"

    def add(self, *notices: str) -> None:
        """Adds notices. One that is repeated moves to the end, since a later notice overrides an earlier one."""
        earlier = [each for each in self.notices if each not in notices]
        self.notices = [*earlier, *dict.fromkeys(notices)][-_MOST_NOTICES:]

    def lost(self, *notices: str) -> None:
        self.state = "lost"
        self.add(*notices)

    def inherit(self, other: "Report") -> None:
        (self.lost if other.state == "lost" else self.add)(*other.notices)

    def rolled_back(self) -> None:
        if self.state != "lost":
            self.state = "rolled_back"

    def close(self, execution: Execution, number: int) -> None:
        """Ends the report of one cell. If its caller gives up, even later, the next result tells the same."""
        notices, was_lost = carried_over(self.notices, number), self.state == "lost"
        self.notices, self.state = [], "kept"

        def carry_over() -> None:
            later, self.notices = self.notices, notices
            (self.lost if was_lost else self.add)(*later)

        execution.when_abandoned(carry_over)
