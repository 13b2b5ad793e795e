"""Matmul and decoder kernels for the CPU, written in C and compiled on first use."""
