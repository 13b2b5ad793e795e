"""Training an EAGLE-3 head to imitate a frozen target on its traces."""
