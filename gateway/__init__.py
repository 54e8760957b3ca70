"""A multi-tenant, OpenAI-compatible gateway for vLLM."""
