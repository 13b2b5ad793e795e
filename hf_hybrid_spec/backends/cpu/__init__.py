"""The fused decoder: a model's whole pass in our compiled code, in float32, on a CPU."""
