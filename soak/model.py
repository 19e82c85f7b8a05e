"""What a session may hold, going by nothing but what its caller has been told."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable

from kernelexec import ExecutionResult
from soak import cells, outcomes, reports
from soak.plan import Call
from soak.reports import FAMILIES, FILES, Loss
from soak.violation import require

TORN = -1
"""A file that was opened for writing, and left empty."""
_HOSTS_FILE = "the host's file"


class Mark:
    """One piece of state. A call that was cut short leaves more than one value possible, until the next look."""

    def __init__(self, subject: str) -> None:
        self.subject = subject
        self.possible = {0}
        self.after_cell: defaultdict[int, set[int]] = defaultdict(set)
        self.set_since_result: set[int] = set()
        """A loss that the next result reports may have come before these."""
        self.owed: str | None = None
        """A loss that has been seen, and that the next result has to report."""

    def assign(self, values: set[int], *, surely: bool) -> None:
        self.possible = set(values) if surely else self.possible | values
        self.set_since_result |= values

    def see(self, value: int) -> None:
        """For a call that has no notices in which to report a loss."""
        if value not in self.possible:
            self.owed = f"{self.subject} held {value} and not {sorted(self.possible)}"
            require(value in self.ever(), f"{self.owed}, and never has before")
        self.possible = {value}

    def go_back(self, loss: Loss) -> None:
        if isinstance(loss.back_to, int):
            require(loss.back_to in self.after_cell, f"it reports the state after cell {loss.back_to}, which never ran")
            values = self.after_cell[loss.back_to]
        else:
            values = {0} if loss.back_to == "nothing" else self.ever()
        self.possible, self.owed = values | self.set_since_result, None

    def ever(self) -> set[int]:
        return {0}.union(*self.after_cell.values())


class SessionModel:
    def __init__(self) -> None:
        self.marks = {subject: Mark(subject) for subject in (*FAMILIES, *FILES)}
        self.hosts_file = {0}
        self.stragglers: set[int] = set()
        self.may_be_over_disk = False
        """A cell that fills the disk has met a fault or given no result, so its file may have stayed."""
        self.is_under_fault = False
        """While the disk is full, or the host is on its way out."""
        self.checkpoints: dict[str, dict[str, set[int]]] = {}
        """What each mark, and the host's file, may be in each checkpoint."""
        self._counts = {0}
        self._undo_to: defaultdict[str, set[int]] = defaultdict(set)
        """Python's mark and the files', before the last cell."""
        self._harmed_until = dict.fromkeys(FAMILIES, -math.inf)
        self._sound_since = dict.fromkeys(FAMILIES, 0.0)
        self._remember()

    def harm(self, families: Iterable[str] = FAMILIES) -> None:
        """A fault excuses failures and reported losses in a language, until a later cell in it has run to its end."""
        self._harmed_until |= dict.fromkeys(families, time.monotonic())

    def share_harm_of(self, other: "SessionModel") -> None:
        self._harmed_until, self.is_under_fault = dict(other._harmed_until), other.is_under_fault

    def is_harmed(self, *families: str) -> bool:
        # A SQL cell borrows frames from the Python worker.
        involved = {*families, "python"} if "sql" in families else families
        return self.is_under_fault or any(self._harmed_until[each] >= self._sound_since[each] for each in involved)

    def assign(self, subject: str, value: int, *, surely: bool) -> None:
        self.marks[subject].assign({value}, surely=surely)
        self._remember()

    def undo(self, *, surely: bool) -> None:
        require(self._undo_to or not surely, "a cell was undone where there was none to undo")
        for subject, values in self._undo_to.items():
            self.marks[subject].assign(values, surely=surely)
        if surely:
            self._undo_to.clear()
        self._remember()

    def checkpoint(self, name: str) -> None:
        """After a fault, it may hold what is left from a loss that no result has reported yet."""
        self.checkpoints[name] = {_HOSTS_FILE: set(self.hosts_file)} | {
            subject: mark.possible | (mark.ever() if self.is_harmed(*FAMILIES) else set())
            for subject, mark in self.marks.items()
        }

    def restore(self, name: str, *, surely: bool) -> None:
        saved = self.checkpoints[name]
        self.hosts_file = saved[_HOSTS_FILE] | (set() if surely else self.hosts_file)
        for subject, mark in self.marks.items():
            mark.assign(saved[subject], surely=surely)
        self._remember()

    def count_from(self, execution_count: int) -> None:
        """A fork at a checkpoint numbers its cells on from there."""
        self._counts = {execution_count}
        self._remember()

    def lose_sight_of(self, call: Call) -> None:
        """A cell gave no result, so any part of it may have run."""
        self._counts |= {count + 1 for count in self._counts}
        self.stragglers.add(call.number)
        self.may_be_over_disk |= call.body == "fill"
        self._note_undo_step(call, self.marks[call.family].possible, surely=False)
        if call.family != "python":
            self.harm([call.family])
        if call.writes:
            self.marks[call.writes].assign({call.number, TORN}, surely=False)
        self.assign(call.family, call.number, surely=False)

    def accept(self, call: Call, result: ExecutionResult, began: float) -> None:
        found, is_whole = outcomes.found_mark(call, result), outcomes.ran_to_its_end(call, result)
        is_excused = self.is_harmed(call.family)
        require(outcomes.ended_as_planned(call, result) or is_excused, f"it ended as {result.status} for no reason")
        counts = {count + 1 for count in self._counts} | (self._counts if found is None else set())
        require(result.execution_count in counts, f"it is cell {result.execution_count}, not one of {sorted(counts)}")
        if call.body == "late" or not is_whole:
            self.stragglers.add(call.number)
        # Only Python has snapshots, and on a busy machine any worker can be too slow to obey an interrupt.
        if not (is_whole or call.family == "python"):
            self.harm([call.family])

        mark, losses = self.marks[call.family], reports.losses(result)
        is_reported = any(loss.subject == call.family for loss in losses)
        on_the_way = self._take_reports(result, losses, mark)
        # A loss that is reported with a cell that failed may have come before the cell, or with its end.
        failed = not is_whole or (call.atomic and result.status != "ok")
        before = on_the_way if failed else mark.possible
        if found is not None:
            require(found in before, f"{call.family} held {found}, but the results so far say {sorted(before)}")
            before = {found}

        was_rolled_back = reports.has_notice(result, "rolled_back")
        if was_rolled_back:
            require(failed and result.state != "kept", f"it was rolled back, yet is {result.status}, {result.state}")
            mark.possible = before
        elif result.state == "rolled_back" or result.status == "crashed":
            require(is_reported, f"it is {result.status} and {result.state}, and no notice says what was lost")
        else:
            require(not (call.atomic and failed) or is_excused, "it was atomic and failed, but was not rolled back")
            kept = {call.number} | (before if found is None else set())
            mark.possible = kept | (mark.possible if failed and is_reported else set())
            self._note_undo_step(call, before, surely=not failed)
        # A fault may have cost the session the snapshot, or the copy of the files, that takes the ballast back.
        self.may_be_over_disk |= call.body == "fill" and is_excused
        if call.writes and (not was_rolled_back or any(loss.subject in FILES for loss in losses)):
            self._note_write(call, result, surely=not failed)

        self._counts = {result.execution_count}
        self._remember()
        for each in self.marks.values():
            each.set_since_result = set()
        if not failed:
            self._sound_since[call.family] = began

    def _take_reports(self, result: ExecutionResult, losses: list[Loss], mark: Mark) -> set[int]:
        """Returns all that `mark` may have been meanwhile."""
        on_the_way = set(mark.possible)
        for loss in losses:
            is_excused = self.is_harmed(*FAMILIES) if loss.subject in FILES else self.is_harmed(loss.subject)
            require(is_excused, f"{loss.subject} lost its state for no reason")
            self.marks[loss.subject].go_back(loss)
            self._remember()
            on_the_way |= mark.possible
        for each in self.marks.values():
            require(not each.owed, f"{each.owed}, and this result does not report it")
        is_lost = reports.has_notice(result, "lost")
        require(result.state == "lost" or not is_lost, f"variables were lost, yet its state is {result.state}")
        is_explained = any(loss.subject in FAMILIES for loss in losses)
        require(result.state != "lost" or is_explained, "its state is lost, and no notice says what was")
        return on_the_way

    def _note_undo_step(self, call: Call, before: set[int], *, surely: bool) -> None:
        if surely:
            self._undo_to.clear()
        if call.family == "python":
            self._undo_to["python"] |= before
            for subject in FILES:
                self._undo_to[subject] |= self.marks[subject].possible

    def _note_write(self, call: Call, result: ExecutionResult, *, surely: bool) -> None:
        assert call.writes
        self.marks[call.writes].assign({call.number} if surely else {call.number, TORN}, surely=surely)
        is_listed = any(file.path.startswith(cells.CELLS_FILES[call.writes]) for file in result.files)
        require(is_listed or not surely or call.writes == "mapped", "the file that it wrote is not among its files")

    def _remember(self) -> None:
        for mark in self.marks.values():
            for count in self._counts:
                mark.after_cell[count] |= mark.possible
