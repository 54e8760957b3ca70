"""HTTP: the only FastAPI code, with plain ASGI on the token path."""
