"""Everything that runs on the kernel side. It works on Python 3.9 and never imports the host library."""
