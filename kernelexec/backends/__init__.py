"""What every backend is built on, wherever it keeps its sessions."""
