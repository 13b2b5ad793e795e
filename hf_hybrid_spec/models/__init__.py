"""Running a Transformers model on drafts, with its KV cache."""
