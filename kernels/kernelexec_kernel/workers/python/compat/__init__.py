"""Patches that make other libraries work in a session as they do in a script or a notebook."""
