"""Coverage-guided fuzzing of the decoders that this project wrote. Run `python -m fuzz --help`."""
