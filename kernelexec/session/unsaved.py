"""Which of a session's variables the store lacks."""

from collections import Counter
from collections.abc import Collection

from kernelexec.state.stored import StoredSession


class UnsavedChanges:
    """The one account of what is unsaved. It keeps a note of that in the store, in case this process is killed."""

    def __init__(self, stored: StoredSession) -> None:
        self.languages: set[str] = set()
        """These have changed since they were last saved, even if they cannot be saved or their worker has gone."""
        self._stored = stored
        self._versions: Counter[str] = Counter()
        self._left_out: dict[str, set[str]] = {}

    def version(self, language: str) -> int:
        """Returns a number that goes up whenever a language's state changes or is lost."""
        return self._versions[language]

    def left_out(self, language: str) -> set[str] | None:
        """Returns the names that the save of a language's present state lacks, or None if it has not been saved."""
        return self._left_out.get(language)

    def changed(self, language: str, cell: int) -> None:
        self.outdated(language)
        self.languages.add(language)
        self.reached(cell)

    def outdated(self, language: str) -> None:
        """No save, begun or finished, is of the language's present state any more."""
        self._versions[language] += 1
        self._left_out.pop(language, None)

    def saved(self, language: str, version: int, left_out: Collection[str], cell: int) -> None:
        """A language has been saved as it was at `version`, without the variables in `left_out`."""
        if version == self._versions[language]:
            self._left_out[language] = set(left_out)
            self.languages.discard(language)
            self.reached(cell)

    def reached(self, cell: int) -> None:
        """The session has got to this execution count."""
        self._stored.note_unsaved(cell, self.languages)

    def clear(self) -> None:
        """The store has the whole session."""
        self.languages.clear()
        self._stored.note_unsaved(None, set())
