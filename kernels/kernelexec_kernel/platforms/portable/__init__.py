"""Systems that have no /proc, such as macOS."""
