"""The host's side of the conversation with a kernel. Nothing that a kernel says is trusted."""
