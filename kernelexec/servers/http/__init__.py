"""The sandbox service: one port, and four protocols over the same sessions."""
