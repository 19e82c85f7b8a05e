"""What runs in a vendor's sandbox, where kernelexec is not installed. The host uploads it as a zip.

A request and its reply are files in the workspace, in the data-only form.
"""

PACKAGE = "_kernelexec_guest"
"""This is what `kernelexec_kernel` is called there, so that it cannot clash with an installed copy."""
PREFIX = "_kernelexec_guest."
"""This starts the name of each of our files in the workspace."""
ARCHIVE, REQUEST = PREFIX + "zip", PREFIX + "request"
