"""Patches that make the standard library work in a session as they do in a script or a notebook.

Each goes through `patching.after_import`, which skips a patch that no longer fits its library.
"""
