"""The public API: executors, which return plain dicts, and the typed sessions behind them."""
