"""vLLM's HTTP API, one file per family of routes."""
