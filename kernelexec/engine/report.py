"""What a session's next result has to tell, gathered as it happens."""

from kernelexec.models.results import State

_MOST_NOTICES = 50


class Report:
    def __init__(self) -> None:
        self.notices: list[str] = []
        self.state: State = "kept"

    def add(self, *notices: str) -> None:
        self.notices = list(dict.fromkeys([*self.notices, *notices]))[-_MOST_NOTICES:]

    def lost(self, notice: str) -> None:
        self.state = "lost"
        self.add(notice)

    def rolled_back(self) -> None:
        if self.state != "lost":
            self.state = "rolled_back"

    def close(self, *, was_read: bool) -> None:
        """Ends the report of one cell. What nobody has read is carried over to the next."""
        if was_read:
            self.notices = []
        if was_read or self.state == "rolled_back":
            self.state = "kept"
