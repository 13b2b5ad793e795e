"""Comparing decoding methods, by the clock and by replay."""
