"""The worker's part of lineage: what each cell read and wrote, and the requests behind scripts, checks and reruns."""
