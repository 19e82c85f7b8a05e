"""What a session's next result has to tell, gathered as it happens."""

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

    def close(self, cell: int, *, was_read: bool) -> None:
        """Ends the report of one cell. What nobody has read is carried over to the next."""
        self.notices = [] if was_read else carried_over(self.notices, cell)
        if was_read or self.state == "rolled_back":
            self.state = "kept"
