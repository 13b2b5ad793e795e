"""How likely the target is to accept a proposed token."""
