"""Kernels on Linux: forks of a warm template, which the host watches through /proc."""
