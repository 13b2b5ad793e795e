"""EAGLE-3 heads: the network, its checkpoints, and its tie to a target."""
