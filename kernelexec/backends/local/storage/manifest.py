"""`session.json`: what is known of a saved session without opening anything that its code wrote."""

import json
from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kernelexec.errors import StateError

FORMAT = 2
LAST_TIME = 253_402_214_400  # 31 December 9999, the last day that `datetime` has.
FILE_NAME = "session.json"
WAYS_ON = "It has been kept, with the workspace. restart() sets it aside and starts afresh; delete removes everything."


class Part(BaseModel):
    """One language's variables."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    file: Annotated[str, Field(pattern=r"^[\w-]+\.state$")]
    size: int
    crc32: int
    cell: int
    """The session's cell count when the variables were as saved."""
    seeds: dict[str, str | None]
    memory: int | None = None
    """The bytes that the variables took while they were live, if that is known. Format 1 lacks it."""


class Manifest(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    format: int = FORMAT
    session_id: str
    isolation: str
    working_directory: str | None
    last_used: Annotated[float, Field(ge=0, le=LAST_TIME)]
    expires: Annotated[float, Field(ge=0, le=LAST_TIME)]
    execution_count: int = 0
    parts: dict[str, Part] = Field(default_factory=dict)
    languages: list[str] = Field(default_factory=list)
    """Those that had state, whether or not it could be saved."""
    notices: list[str] = Field(default_factory=list)
    """What the next result still has to tell."""
    lost: bool = False
    """Whether that includes a lost kernel."""

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        path = folder / FILE_NAME
        try:
            fields = json.loads(path.read_bytes())
            if fields["format"] > FORMAT:
                raise StateError(
                    f"{path} has format {fields['format']}, from a newer kernelexec; this one reads up to {FORMAT}. "
                    f"Upgrade to open it. {WAYS_ON}"
                )
            return cls.model_validate(fields)
        except FileNotFoundError:
            if not any(folder.glob("*.state")):
                return None
            raise StateError(f"The saved session is damaged: {path} is missing. {WAYS_ON}") from None
        except (OSError, ValueError, ValidationError, LookupError, TypeError, RecursionError) as error:
            raise StateError(f"The saved session is damaged: {path} cannot be read. {WAYS_ON}") from error

    def to_bytes(self) -> bytes:
        return json.dumps(self.model_dump(), indent=1).encode()
