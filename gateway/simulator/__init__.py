"""A simulated vLLM engine: `model` runs in virtual time, and `server` puts it behind HTTP."""
