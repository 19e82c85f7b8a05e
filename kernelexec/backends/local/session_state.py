"""The state that a checkpoint keeps and that a fork starts from: variables, folders and the record of cells."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from kernelexec.backends.local import temporary
from kernelexec.backends.local.archive import Archive
from kernelexec.backends.local.autosave import save_live
from kernelexec.backends.local.history import Snapshot
from kernelexec.backends.local.journal import Journal
from kernelexec.backends.local.runtime import Runtime
from kernelexec.backends.local.storage import Manifest, Part
from kernelexec.backends.report import Report
from kernelexec.errors import LimitError, StateError, WorkspaceError
from kernelexec.kernel.connection import Kernel
from kernelexec.kernel.languages import PYTHON
from kernelexec.kernel.launchers.folders import Layout
from kernelexec.kernel.worker import describe_unsaved
from kernelexec.workspace import remove_tree

WORKSPACE, PACKAGES, HOME, TEMPORARY = "workspace", "packages", "home", "temporary"


def folders_of(layout: Layout, kernel: Kernel | None = None) -> dict[str, Path]:
    """Returns the places of a session's own files, by the names that notices use."""
    tmp = temporary.folder_of(layout, kernel)
    return {WORKSPACE: layout.workspace, PACKAGES: layout.packages, HOME: layout.home, TEMPORARY: tmp}


def existing(folders: dict[str, Path]) -> dict[str, Path]:
    """Leaves out the folders that this kind of kernel lacks, and any that a cell has replaced with a link."""
    return {
        name: path for name, path in folders.items() if path.is_dir() and (name == WORKSPACE or not path.is_symlink())
    }


@dataclass
class SessionState:
    """Where to find each part of one state of a session."""

    folders: dict[str, Path]
    journal: Path
    execution_count: int
    parts_folder: Path
    parts: dict[str, Part] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    """A session that starts from here has to give these."""
    options: Path | None = None
    """This is the file with the session's own options, which may be missing."""
    snapshot: Snapshot | None = None
    """This has the Python variables too, if they are in memory."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Returns the state that is saved in a folder which is laid out as a session's."""
        manifest, layout = Manifest.read(folder), Layout(folder, None)
        if manifest is None:
            raise StateError(f"The saved state in {folder} is missing.")
        folders = existing(folders_of(layout))
        return cls(
            folders,
            layout.journal,
            manifest.execution_count,
            folder,
            manifest.parts,
            list(manifest.notices),
            layout.options,
        )


def copy_folders(
    folders: Mapping[str, Path],
    journal: Path,
    layout: Layout,
    copy: Callable[[str, Path, Path], object],
    report: Report,
) -> None:
    """Copies a session's folders and its record of cells to `layout`. It blocks.

    `copy` takes a folder's name, its path and an empty target. A failure raises for the workspace and the packages. Any
    other folder is left out whole, and named in `report`.
    """
    targets = folders_of(layout)
    try:
        for name, source in folders.items():
            targets[name].mkdir(exist_ok=True)
            try:
                copy(name, source, targets[name])
            except (LimitError, WorkspaceError) as error:
                if name in (WORKSPACE, PACKAGES):
                    raise
                remove_tree(targets[name])
                report.add(f"The files in the {name} folder were not carried over. {error}")
        layout.journal.parent.mkdir(exist_ok=True)
        Journal(journal).copy_to(Journal(layout.journal))
    except OSError as error:
        raise WorkspaceError(f"The folder {layout.folder} cannot be written: {error.strerror}") from error


async def copy_variables(runtime: Runtime, target: Archive, languages: set[str]) -> list[str]:
    """Adds the variables of these languages to `target`. Returns notices of what was left out."""
    notices = []
    for language in sorted(languages):
        archive = runtime.archive
        if archive and language not in runtime.history.changed_languages:
            async with archive.writing:
                if (part := archive.part(language)) and not part.changes_on_load:
                    await target.link_part(archive.saved.folder, language, part)
                    continue
        notices += describe_unsaved(await save_live(runtime, target, language), "saved")
    return notices


def languages_with_state(runtime: Runtime) -> set[str]:
    """Returns the languages that have variables, live or saved."""
    return runtime.history.changed_languages | (runtime.archive.languages if runtime.archive else set())


def savable_languages(runtime: Runtime, report: Report) -> set[str]:
    """Returns the languages whose variables can be copied, and names the others in `report`."""
    if runtime.archive and runtime.archive.damage:
        raise runtime.archive.damage
    languages = languages_with_state(runtime)
    for language in sorted(languages):
        if not runtime.language(language).can_save:
            languages.remove(language)
            report.add(f"The state of {language} cannot be saved, and was not carried over.")
    return languages


def forked(parts: dict[str, Part], *, reseed: bool) -> dict[str, Part]:
    """Returns the same parts, with Python's marked to be reseeded when it loads."""
    marks = {"is_forked": True, "reseed": reseed}
    return {language: part.model_copy(update=marks) if language == PYTHON else part for language, part in parts.items()}
