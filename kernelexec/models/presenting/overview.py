"""The account of a session's variables and files that a model reads."""

from collections.abc import Mapping, Sequence

from kernelexec.models.files import FileInfo
from kernelexec.models.variables import VariableInfo

_LONGEST_LINE = 400


def overview(variables: Mapping[str, Sequence[VariableInfo]], files: Sequence[FileInfo] | None, max_chars: int) -> str:
    """Returns the variables and files as text for a prompt. `files` is None if there are too many to list."""
    sections = {
        "Variables" if language == "python" else f"Variables in {language}": [
            f"{each.name} ({each.type}): {each.summary}" if each.summary else f"{each.name} ({each.type})"
            for each in listed
        ]
        for language, listed in variables.items()
    }
    shallow_first = sorted(files or (), key=lambda file: file.path.count("/"))
    sections["Files"] = (
        ["too many to list"] if files is None else [f"{each.path} ({each.size:,} bytes)" for each in shallow_first]
    )
    # The shortest section goes first, and leaves what it does not need of its share to the others.
    texts: dict[str, str] = {}
    for title in sorted(sections, key=lambda title: sum(map(len, sections[title]))):
        room = (max_chars - sum(len(text) + 1 for text in texts.values())) // (len(sections) - len(texts))
        texts[title] = _section(title, sections[title], room)
    return "\n".join(texts[title] for title in sections)[:max_chars]


def _section(title: str, entries: list[str], room: int) -> str:
    lines = [f"{title}:" if entries else f"{title}: none"]
    room -= len(lines[0]) + len(f"\n- and {len(entries):,} more")
    for index, entry in enumerate(entries):
        # A name could otherwise pass for lines of this account.
        line = "- " + " ".join(entry.split("\n"))[:_LONGEST_LINE]
        room -= len(line) + 1
        if room < 0:
            lines.append(f"- and {len(entries) - index:,} more")
            break
        lines.append(line)
    return "\n".join(lines)
