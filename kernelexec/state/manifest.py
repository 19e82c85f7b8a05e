"""The record that makes one of a session's states the current one."""

import json
from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kernelexec.errors import StateError
from kernelexec.models.files import Arrival
from kernelexec.state.states import Part

FORMAT = 3
LAST_TIME = 253_402_214_400  # 31 December 9999, the last day that `datetime` has.
FILE_NAME = "session.json"
RECOVERY_ADVICE = (
    "It has been kept, with the workspace. restart() sets it aside and starts afresh; delete removes everything."
)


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
    """In a manifest of an earlier format, this is empty until `upgrade` has read them."""
    languages: list[str] = Field(default_factory=list)
    """These languages had state, whether or not it could be saved."""
    notices: list[str] = Field(default_factory=list)
    """The next result has yet to give these notices."""
    notice_kinds: dict[str, str] = Field(default_factory=dict)
    uploads: dict[str, Arrival] = Field(default_factory=dict)
    """The next result has yet to announce these files."""
    lost: bool = False
    """This is true if the notices include a lost kernel."""
    checkpoint: str | None = None
    """This checkpoint was made or restored last."""
    restoring: Annotated[str, Field(pattern=r"^restoring-\w+$")] | None = None
    """While a file has this name, the folders have yet to become those of the state that it names."""

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        path = folder / FILE_NAME
        try:
            fields = json.loads(path.read_bytes())
            if fields["format"] > FORMAT:
                raise StateError(
                    f"{path} has format {fields['format']}, from a newer kernelexec; this one reads up to {FORMAT}. "
                    f"Upgrade to open it. {RECOVERY_ADVICE}"
                )
            return cls.model_validate(fields if fields["format"] == FORMAT else fields | {"parts": {}})
        except FileNotFoundError:
            if not any(folder.glob("*.state")) and not any(folder.glob("chunks/*")):
                return None
            raise StateError(f"The saved session is damaged: {path} is missing. {RECOVERY_ADVICE}") from None
        except (OSError, ValueError, ValidationError, LookupError, TypeError, RecursionError) as error:
            raise StateError(f"The saved session is damaged: {path} cannot be read. {RECOVERY_ADVICE}") from error

    def to_bytes(self) -> bytes:
        return json.dumps(self.model_dump()).encode()
