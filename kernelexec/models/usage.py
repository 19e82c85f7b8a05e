"""What a session's processes have used of the machine."""

from kernelexec.models.base import Model


class Usage(Model):
    """What a session has used since its previous result, as measured from outside the sandbox."""

    cpu_seconds: float
    """The CPU time of all of its processes and threads, so the sum over its results is its whole use."""
    peak_memory: float
    """The most that it held during the call beyond a fresh kernel, in MB. It is sampled."""


class Gauges(Model):
    """What a session holds at one moment. A session with no kernel has used no CPU time, and holds no memory."""

    cpu_seconds: float = 0
    """The total since its kernel started."""
    memory: int = 0
    """This is in bytes, beyond a fresh kernel."""
    disk: int = 0
    """The size in bytes of the files in its workspace."""
