"""The switch with which tests run the code for a GPU on a CPU."""

import os

SWITCH = "HF_HYBRID_SPEC_INTERPRET"


def is_interpreting() -> bool:
    return os.environ.get(SWITCH) == "1"
