"""The backends that keep sessions: this machine, an HTTP service, a Ray cluster, or a vendor."""
