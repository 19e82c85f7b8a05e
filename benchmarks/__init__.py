"""kernelexec beside stock jupyter-client and ipykernel. Run with `uv run python -m benchmarks`."""
