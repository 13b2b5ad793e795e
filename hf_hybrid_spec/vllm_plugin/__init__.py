"""The speculative method "hybrid_verified" for vLLM. `hf_hybrid_spec_vllm` registers it."""
