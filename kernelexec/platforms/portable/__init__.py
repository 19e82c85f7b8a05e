"""Kernels that start cold, as on macOS: each worker imports its own libraries, and psutil finds its processes."""
