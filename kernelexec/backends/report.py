"""What a session's next result has to tell, gathered as it happens."""

from kernelexec.backends.execution import Execution
from kernelexec.models.files import Arrival
from kernelexec.models.notices import Notice
from kernelexec.models.outcome import State

_MOST_NOTICES = 50


def carried_over(notices: list[Notice], cell: int) -> list[Notice]:
    """Returns a cell's notices as a later result gives them, where a rollback must not seem to be the later cell's."""
    return [
        Notice("earlier_rollback", f"About cell {cell}: {each.text}") if each.kind == "rolled_back" else each
        for each in notices
    ]


class Report:
    """Collects the notices and the `state` for a session's next result."""

    def __init__(self) -> None:
        self.notices: list[Notice] = []
        self.state: State = "kept"
        self.uploads: dict[str, Arrival] = {}
        """These become notices only as a cell starts, since it takes a kernel to describe them."""

    @property
    def texts(self) -> list[str]:
        return [each.text for each in self.notices]

    def add(self, *notices: Notice, is_loss: bool = False) -> None:
        """Adds notices. One that is repeated moves to the end, since a later notice overrides an earlier one."""
        earlier = [each for each in self.notices if each not in notices]
        self.notices = [*earlier, *dict.fromkeys(notices)][-_MOST_NOTICES:]
        if is_loss:
            self.state = "lost"

    def lost(self, text: str) -> None:
        self.add(Notice("lost", text), is_loss=True)

    def inherit(self, other: "Report") -> None:
        self.add(*other.notices, is_loss=other.state == "lost")
        self.uploads |= other.uploads

    def clear(self) -> None:
        self.notices, self.state, self.uploads = [], "kept", {}

    def rolled_back(self, text: str) -> None:
        self.add(Notice("rolled_back", text))
        if self.state != "lost":
            self.state = "rolled_back"

    def close(self, execution: Execution, number: int) -> None:
        """Ends the report of one cell. If its caller gives up, even later, the next result tells the same."""
        notices, was_lost = carried_over(self.notices, number), self.state == "lost"
        self.notices, self.state = [], "kept"

        def carry_over() -> None:
            later, self.notices = self.notices, notices
            self.add(*later, is_loss=was_lost)

        execution.when_abandoned(carry_over)
