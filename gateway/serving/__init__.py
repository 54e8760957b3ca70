"""The life of a request. Start with `pipeline.py`."""
