"""The seam between the session API and whatever keeps the sessions: the engine, or a service."""
