"""One file for each wire API: its fields, its size, its usage, its events and its errors."""
