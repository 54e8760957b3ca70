"""`plan`: what an engine holds, and which split of the cards suits the traffic."""
