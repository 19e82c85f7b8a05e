"""The Jupyter protocol, served on the host by one more client of a session."""

from kernelexec.jupyter.server import JupyterServer

__all__ = ["JupyterServer"]
