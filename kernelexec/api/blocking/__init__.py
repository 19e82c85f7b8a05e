"""The blocking API. `scripts/build-blocking-api` generates the other files here from the async API."""
