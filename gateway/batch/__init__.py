"""Files and batches. Their rows feed the same pipeline as every other request."""
