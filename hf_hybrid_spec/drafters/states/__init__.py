"""Running the networks that draft from the target's hidden states, on a CPU and as CUDA graphs."""
