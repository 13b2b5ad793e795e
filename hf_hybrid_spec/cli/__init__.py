"""The hf-hybrid-spec command."""
