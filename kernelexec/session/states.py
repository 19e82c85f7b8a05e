"""The two things that can be done with a whole session: to capture its state, and to restore one."""

import contextlib
import functools
from dataclasses import dataclass, replace

from kernelexec.backends.report import Report
from kernelexec.background import offload
from kernelexec.errors import KernelExecError, StateError
from kernelexec.kernel.languages import PYTHON
from kernelexec.models.notices import Notice, of_kind
from kernelexec.session.archive import require_finished
from kernelexec.session.files import FILES_STAYED
from kernelexec.session.history import Snapshot
from kernelexec.session.journal import Journal
from kernelexec.session.runtime import Runtime
from kernelexec.session.saving import SessionSaver
from kernelexec.state.manifest import RECOVERY_ADVICE
from kernelexec.state.outcome import RestoreOutcome
from kernelexec.state.states import State
from kernelexec.state.trees import Files
from kernelexec.workspace import names

_PRESENT = ""
"""The present snapshot is pinned under this name during a restore. No checkpoint can have it."""


@dataclass(frozen=True)
class Capture:
    """A state, whose chunks its holder keeps in use."""

    state: State
    snapshot: Snapshot | None = None
    """This has the Python variables too, or alone."""
    unsaved: tuple[str, ...] = ()
    """These notices say what the saved variables lack. Loading them gives the same."""


class States:
    """Captures and restores one session's states, in the session's turn."""

    def __init__(self, runtime: Runtime, saver: SessionSaver) -> None:
        self._runtime = runtime
        self._history = runtime.history
        self._archive = runtime.archive
        self._saver = saver
        self._report = runtime.report
        self._unfinished: State | None = None

    async def capture(self, *, in_memory: bool = False, with_directory: bool = False) -> Capture:
        """Returns the present state. Only what has changed is written.

        With `in_memory`, Python's variables are not saved if a snapshot can have them.
        """
        runtime, archive = self._runtime, self._archive
        archive.require_whole()
        changing = {language for language, part in archive.parts.items() if part.changes_on_load}
        languages = runtime.savable_languages | changing
        snapshot = await runtime.snapshot_now() if in_memory else None
        unsaved = await self._saver.save(languages - {PYTHON} if snapshot else languages)
        parts = {language: part for language, part in archive.parts.items() if not (snapshot and language == PYTHON)}
        snapshot = snapshot or await runtime.snapshot_now()
        files, notices = await runtime.files.capture(await offload(self._last_files), with_directory=with_directory)
        for language in sorted(self._history.changed_languages - runtime.savable_languages):
            notices.append(f"The state of {language} cannot be saved, and was not carried over.")
        state = State(self._history.execution_count, parts, files, notices, await offload(archive.stored.kept))
        return Capture(state, snapshot, tuple(each.text for each in unsaved))

    async def restore(self, name: str, state: State) -> None:
        """Takes the session to a checkpoint's state, or raises and leaves its variables and files as they are."""
        runtime, archive, report = self._runtime, self._archive, self._report
        archive.require_whole()
        is_in_memory = name in self._history.pinned and runtime.kernel is not None and runtime.kernel.is_alive
        must_load = PYTHON in state.parts and not is_in_memory
        for language, part in state.parts.items():
            if language != PYTHON or must_load:
                await offload(archive.stored.chunks.check, part.content)
        notice = Notice(
            "restored", f"The session went back to checkpoint {name!r}, made after cell {state.execution_count}."
        )
        with archive.stored.chunks.in_use():
            uploads = await runtime.files.uploads()
            if must_load:
                outcome = await self._try(name, state, notice)
            else:
                outcome = await self._become(state, name, name, notice)
        for language in self._history.languages - {PYTHON}:
            await runtime.end_worker(language)
        later = uploads - await offload(Journal(runtime.files.layout.journal).uploads)
        if gone := [path for path in outcome.changed if path in later]:
            runtime.files.forget_added(gone)
            listed = names.quote_all(gone)
            report.add(Notice("files", f"That removed or replaced these files, which were added later: {listed}."))
        await offload(archive.stored.sweep)

    async def finish_restore(self) -> None:
        """Finishes a restore that has met a full disk, or raises while there is still no room."""
        if self._unfinished:
            await self._put_files_back(self._unfinished)

    async def _try(self, name: str, state: State, notice: Notice) -> RestoreOutcome:
        """Restores a state whose variables may fail to load, with the present one kept to come back to."""
        runtime, history, report = self._runtime, self._history, self._report
        present, checkpoint, untold = await self._capture_present(), self._archive.checkpoint, Report()
        untold.inherit(report)
        if present.snapshot:
            await runtime.apply(history.checkpoint_made(_PRESENT, present.snapshot))
        try:
            outcome = await self._become(state, None, name, notice)
            try:
                await runtime.prepare(PYTHON)
            except KernelExecError as error:
                report.notices, report.state = untold.notices, untold.state
                await self._become(replace(present.state, notices=[]), _PRESENT, checkpoint)
                if present.snapshot and PYTHON not in (*history.languages, *present.state.parts):
                    await runtime.lose(PYTHON, "A restore failed, and so did the snapshot from before it.")
                problem = str(error).removesuffix(RECOVERY_ADVICE).strip()
                raise StateError(
                    f"Checkpoint {name!r} was not restored, and the session is as it was. {problem}"
                ) from error
        finally:
            await runtime.apply(history.checkpoint_dropped(_PRESENT))
        return outcome

    async def _capture_present(self) -> Capture:
        with contextlib.suppress(StateError):
            return await self.capture()
        try:
            return await self.capture(in_memory=True)  # A value that cannot be saved may be the reason to go back.
        except StateError as error:
            advice = "A restore keeps the present state until the checkpoint has loaded. To give it up, restart() first"
            raise StateError(f"{error}. {advice}.") from error

    async def _become(
        self, state: State, pinned: str | None, checkpoint: str | None, *notices: Notice
    ) -> RestoreOutcome:
        """Makes a state the current one, with the `pinned` snapshot if that wakes. Other variables load when needed."""
        runtime, history, archive = self._runtime, self._history, self._archive
        stayed = [Notice("files", FILES_STAYED)] if runtime.files.layout.directory and notices else []
        notices = (*notices, *of_kind("left_out", state.notices), *stayed)
        outcome = RestoreOutcome()

        async def replace_all_but(spared: str | None) -> list[Notice]:
            nonlocal outcome
            # A language that cannot be saved could not come back, so it goes only once the restore is sure.
            for language in sorted(history.languages - {spared}):
                if language in history.languages and (language == PYTHON or runtime.language(language).can_save):
                    await runtime.end_worker(language)
            outcome = await self._put_files_back(state)
            return []

        async with archive.writing:  # No autosave of the earlier state may land after this.
            await runtime.files.prepare(state.files)
            try:
                await archive.begin_restore(state, history.execution_count, checkpoint, *notices)
            except BaseException:
                await runtime.files.give_up_restore()
                raise
            self._report.add(*notices)
            snapshot = history.pinned.get(pinned) if pinned is not None and runtime.kernel else None
            went_back = "only_files" if snapshot else "nothing"
            try:
                if snapshot and pinned is not None:
                    restored = functools.partial(history.checkpoint_restored, pinned)
                    went_back = await runtime.go_back(snapshot, lambda: replace_all_but(PYTHON), restored)
                if went_back == "nothing":
                    await replace_all_but(None)
            finally:
                if pinned is not None and went_back != "done":
                    await runtime.apply(history.checkpoint_dropped(pinned))
                if went_back == "only_files" and runtime.kernel:
                    await runtime.end_worker(PYTHON)
        return outcome

    async def _put_files_back(self, state: State) -> RestoreOutcome:
        self._unfinished = state
        outcome = await self._runtime.files.restore(state.files)
        require_finished(outcome)
        await offload(self._archive.stored.end_restore)
        self._unfinished = None
        self._report.add(*of_kind("files", outcome.notices))
        return outcome

    def _last_files(self) -> Files:
        """Returns the files of the last checkpoint, so that those which have grown since are cut as they were there."""
        stored = self._archive.stored
        with contextlib.suppress(StateError):
            if not stored.files.has_captured and (last := stored.checkpoints().get(self._archive.checkpoint or "")):
                return State.read(stored.chunks, last.state).files
        return {}
