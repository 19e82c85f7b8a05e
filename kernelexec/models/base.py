"""What all of the models share."""

from pydantic import BaseModel, ConfigDict

_LONGEST_IN_REPR = 60


class Model(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


def brief(text: str) -> str:
    """Returns a field, as a `repr` shows it."""
    return repr(text if len(text) <= _LONGEST_IN_REPR else f"{text[:_LONGEST_IN_REPR]}…")
