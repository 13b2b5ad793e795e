"""Which proposed tokens are worth a place in the next target pass."""
