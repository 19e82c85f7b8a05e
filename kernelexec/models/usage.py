"""What a session's processes have used of the machine."""

from kernelexec.models.base import Model


class Usage(Model):
    """What a session has used since its previous result, as measured from outside the sandbox."""

    cpu_seconds: float
    """This covers all of the session's processes and threads, so the sum over its results is its whole use."""
    peak_memory: float
    """This is the most that it held during the call beyond a fresh kernel, in MB. It is sampled."""
