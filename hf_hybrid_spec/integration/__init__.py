"""The ways in: the generators, generate() and generate_batch()."""
