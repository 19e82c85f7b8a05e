"""The sandbox service: one port, and three protocols over the same sessions."""
