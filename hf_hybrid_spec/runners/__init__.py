"""What every backend's runner is given: reused prefixes, length limits, and room in memory."""
