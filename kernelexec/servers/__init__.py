"""Executors offered to other processes. The public surface is the command line and the protocols."""
