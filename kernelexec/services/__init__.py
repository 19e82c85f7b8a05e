"""Sessions that are kept elsewhere: by `kernelexec serve` or by a vendor."""
