"""Executors offered to other processes."""
