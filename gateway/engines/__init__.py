"""Talking to engines, starting them and watching them: all that differs by platform."""
