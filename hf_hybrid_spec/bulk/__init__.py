"""Working through many prompts, in one process or on Ray."""
