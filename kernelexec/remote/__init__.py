"""The backends whose sessions are kept elsewhere: by an HTTP service, a Ray cluster, or a vendor."""
