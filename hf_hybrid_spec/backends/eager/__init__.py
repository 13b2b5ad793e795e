"""Trees and chains in the model's own forward, on any device."""
