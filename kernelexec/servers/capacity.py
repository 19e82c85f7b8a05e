"""How much the sandbox service takes on."""

from typing import Annotated

from pydantic import Field

from kernelexec.options import Arguments, Count, Megabytes, Seconds


class Capacity(Arguments):
    max_calls: Count = 256
    """This many requests may be using a session, or waiting for one, at a time."""
    max_timeout: Seconds = 300
    """This is the most seconds that a client may ask for a cell or a command."""
    max_sessions_per_token: Count = 10_000
    max_transfer: Annotated[float, Field(ge=1, le=2**30)] = 4096
    """This is the largest file that a client may upload or download, in MB."""
    max_session_memory: Megabytes | None = None
    """This is the most `max_memory` that a client may ask for a session. None means the executor's own."""
    grace: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 20
    """Running cells get this many seconds to finish when the server is told to stop."""
