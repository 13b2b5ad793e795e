"""The backend "graphs": the model's own forward as CUDA graphs, over a pool of slots."""
