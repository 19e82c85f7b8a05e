"""A cell's outcome as a language model or a person reads it."""
