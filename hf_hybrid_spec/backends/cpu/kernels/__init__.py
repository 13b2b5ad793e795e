"""The fused decoder's C code, and its bindings."""
