"""Our Triton kernels, whose result for a token has the same bits in any pass. They need Triton.

Three rules give that:

- A matmul sums over its depth in one order. Its tiles only decide which program does a sum.
- Attention takes keys by their column in the text, in blocks and splits at fixed columns.
- Any other sum is done by a kernel whose shape does not depend on the pass.
"""
