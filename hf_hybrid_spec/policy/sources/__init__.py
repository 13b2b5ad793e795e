"""What proposes tokens without running a model."""
