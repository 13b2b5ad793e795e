"""The inner loops of drafting, in freestanding C, and their Python declarations."""
