"""Installs vLLM's wheel beside the PyTorch that is there, without what it needs only for CUDA."""

import subprocess
import sys
from importlib.metadata import requires

GPU_ONLY = (
    *("apache-tvm-ffi", "fastsafetensors", "flashinfer", "humming", "instanttensor", "nvidia"),
    *("nvtx", "pynvvideocodec", "quack", "tilelang", "tokenspeed", "torch"),
)

install = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
subprocess.run([*install, "--no-deps", sys.argv[1]], check=True)
needs = [need for need in requires("vllm") if not need.lower().startswith(GPU_ONLY)]
needs = [need for need in needs if "extra ==" not in need]
subprocess.run([*install, "--no-warn-conflicts", *needs, *sys.argv[2:]], check=True)
