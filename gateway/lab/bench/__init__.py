"""`make bench`: the gateway beside the bare engine and its peers."""
