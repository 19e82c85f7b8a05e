"""The account of a session's variables and files that a model reads."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from kernelexec.models.files import FileInfo
from kernelexec.models.variables import CodeLine, Origin, VariableInfo

_LONGEST_LINE = 400
_TABLE = re.compile(r"([\d,]+ rows? x [\d,]+ columns?): (.*)", re.DOTALL)
_PARTLY_LISTED = re.compile(r"\.\.\. [\d,]+ more$")


class FileOrigin(NamedTuple):
    is_upload: bool = False
    cell: int | None = None
    """This cell wrote to the file last."""


class Entry(NamedTuple):
    """One thing in a section. If there is no room for its lines, it may still be named."""

    name: str
    lines: list[str]


Sections = dict[str, list[Entry]]


def variable_entries(variables: Sequence[VariableInfo], origins: Sequence[Origin]) -> list[Entry]:
    """Returns the variables in the order of `origins`, and then the others, the last to be defined first."""
    known = {each.name: each for each in origins}
    rank = {name: len(known) - index for index, name in enumerate(known)}
    first_with: dict[str, str] = {}
    entries = []
    for each in sorted(variables, key=lambda each: rank.get(each.name, 0))[::-1]:
        summary = each.summary
        if (table := _TABLE.fullmatch(summary)) and (first := first_with.setdefault(table[2], each.name)) != each.name:
            same = f"{'the first are the same' if _PARTLY_LISTED.search(summary) else 'the same'} as in {first}"
            summary = f"{table[1]}: {min(table[2], same, key=len)}"
        head = f"{each.name} ({each.type}): {summary}" if summary else f"{each.name} ({each.type})"
        entries.append(Entry(each.name, [head, *_origin_lines(known.get(each.name))]))
    return entries


def _origin_lines(origin: Origin | None) -> Iterator[str]:
    def line(verb: str, found: CodeLine) -> str:
        return f"{verb} in cell {found.cell}: {found.code}" if found.code else f"{verb} in cell {found.cell}"

    if origin and origin.is_from_host:
        yield "set by the application"
    if origin and origin.made:
        yield line("made", origin.made)
    if origin and origin.changed:
        yield line("changed", origin.changed)


def file_sections(files: Sequence[FileInfo], origins: Mapping[str, FileOrigin]) -> Sections:
    """Returns the uploads, the outputs, and the files of which neither is known, each with the latest first."""
    sections: Sections = {"Uploads": [], "Outputs": [], "Files": []}
    rank = {path: index for index, path in enumerate(origins)}
    for file in sorted(files, key=lambda file: (file.path.count("/"), -rank.get(file.path, 0))):
        is_upload, cell = origins.get(file.path, FileOrigin())
        written = f", {'changed' if is_upload else 'written'} in cell {cell}" if cell else ""
        size = "1 byte" if file.size == 1 else f"{file.size:,} bytes"
        title = "Uploads" if is_upload else "Outputs" if cell else "Files"
        sections[title].append(Entry(file.path, [f"{file.path} ({size}{written})"]))
    return {title: entries for title, entries in sections.items() if entries} or {"Files": []}


def overview(sections: Sections, max_chars: int) -> str:
    """Returns text for a prompt. The first section has three shares of the room, and the others one each."""
    shares = {title: 1 if index else 3 for index, title in enumerate(sections)}
    needs = {title: sum(len(line) + 3 for each in sections[title] for line in each.lines) for title in sections}
    # The section that needs least of its share goes first, and leaves the rest to the others.
    texts: dict[str, str] = {}
    for title in sorted(sections, key=lambda title: needs[title] / shares[title]):
        room = max_chars * shares[title] // sum(share for other, share in shares.items() if other not in texts)
        texts[title] = _section(title, sections[title], room)
        max_chars -= len(texts[title]) + 1 if texts[title] else 0
    return "\n".join(texts[title] for title in sections if texts[title])


def _section(title: str, entries: list[Entry], room: int) -> str:
    """Returns as many entries as fit, and then the names of as many more."""
    text = f"{title}:" if entries else f"{title}: none"
    shown = 0
    for entry in entries:
        block = "\n- " + "\n  ".join(map(_one_line, entry.lines))
        rest = len(entries) - shown - 1
        # After the first, up to a fifth of the room is kept for names.
        kept = max(len(f"\n- and {rest:,} more"), min(room // 5, 12 * rest) if shown else 0) if rest else 0
        if len(text) + len(block) + kept > room:
            break
        text, shown = text + block, shown + 1
    if rest_names := [each.name for each in entries[shown:]]:
        text += f"\n- {'and ' if shown else ''}{len(rest_names):,} {'more' if shown else 'in all'}"
        for index, name in enumerate(map(_one_line, rest_names)):
            addition, ending = f"{',' if index else ':'} {name}", ", ..." if index < len(rest_names) - 1 else ""
            if len(text) + len(addition) + len(ending) > room:
                text += ", ..." if index else ""
                break
            text += addition
    return text if len(text) <= room else ""


def _one_line(text: str) -> str:
    """A name could otherwise pass for lines of this account."""
    line = " ".join(text.splitlines())
    return line if len(line) <= _LONGEST_LINE else line[: _LONGEST_LINE - 3] + "..."
