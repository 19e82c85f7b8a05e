"""How much the sandbox service takes on."""

from typing import Annotated

from pydantic import Field

from kernelexec.options import Arguments, Count, Seconds


class Capacity(Arguments):
    max_calls: Count = 256
    """This many requests may be using a session, or waiting for one, at a time."""
    max_timeout: Seconds = 300
    """This is the most seconds that a client may ask for a cell."""
    max_sessions_per_token: Count = 10_000
    grace: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 20
    """Running cells get this many seconds to finish when the server is told to stop."""
