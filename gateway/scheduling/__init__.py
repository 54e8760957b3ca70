"""Who runs next, where, and who steps aside. No I/O and no clock: events in, decisions out."""
