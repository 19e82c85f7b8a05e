"""Sessions whose kernels this process runs: one async core, on the private loop."""
