"""The request record. The log, the metrics and the traces are views of it."""
