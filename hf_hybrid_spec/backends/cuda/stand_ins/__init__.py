"""Our kernels in the place of the modules that we know, for one pass. These need Triton.

Each stand-in reads its module when it is called. If it cannot vouch for what it finds, the module's
own code runs, and `functions.py` may still put that code's sums in order.
"""
