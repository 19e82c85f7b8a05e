"""Looks into tables and documents, to tell a model how to read an upload and how a file of its own has come out."""
