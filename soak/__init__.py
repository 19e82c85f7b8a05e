"""Many mixed calls under injected faults, each checked against a model of its session. See docs/testing.md."""
