"""Puts the compiled libraries into a wheel.

HF_HYBRID_SPEC_TARGET names the system to build for, as in toolchain.py. By default it is this one.
"""

import os
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CompileHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        toolchain = runpy.run_path(str(Path(self.root, "tools", "toolchain.py")))
        targets = toolchain["TARGETS"]
        chosen = os.environ.get("HF_HYBRID_SPEC_TARGET")
        if chosen and chosen not in targets:
            raise ValueError(f"HF_HYBRID_SPEC_TARGET must be one of {[*targets]}, not {chosen!r}.")
        target = targets[chosen] if chosen else toolchain["host"]()
        names = toolchain["names"](target)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            paths = list(pool.map(toolchain["built"], names, [target] * len(names)))
        if version != "editable":  # a clone loads them from where they were built
            places = {str(path): f"hf_hybrid_spec/machine/lib/{path.name}" for path in paths}
            build_data["force_include"] |= places
            build_data.update(pure_python=False, tag=f"py3-none-{target.tag}")
