"""What the machine has: compiled libraries, free memory, and a container's limits."""
