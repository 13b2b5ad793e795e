"""Install the package as users do, in a clean environment outside the checkout, and run the demo.

    python tests/check_release.py wheel|git [REQUIREMENT...]

`git` installs the last commit. Requirements, such as a PyTorch release, are installed first,
where they can be.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import venv
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DEMO = "demo", "--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--max-new-tokens", "24"
SHIPPED = """
import importlib.metadata, importlib.resources, importlib.util, sys
import hf_hybrid_spec.cli.main
assert "torch" not in sys.modules and "transformers" not in sys.modules, "--help would be slow"
package = importlib.resources.files("hf_hybrid_spec")
assert str(package).startswith(sys.prefix) and (package / "py.typed").is_file()
assert any(file.name == "LICENSE" for file in importlib.metadata.files("hf-hybrid-spec"))
assert importlib.util.find_spec("ziglang") is None, "a compiler was installed"
from hf_hybrid_spec.backends.cpu.kernels import native
assert all(native.library(dtype) for dtype in native.DTYPES)
for name in hf_hybrid_spec.__all__:  # none needs an extra
    getattr(hf_hybrid_spec, name)
"""


def main(kind, *requirements):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        venv.create(folder / "venv", with_pip=True)

        (programs := folder / "programs").mkdir()  # all that the PATH has, so no system compiler
        (programs / "git").symlink_to(shutil.which("git"))

        def run(program, *arguments):
            command, path = [folder / "venv" / "bin" / program, *arguments], {"PATH": str(programs)}
            subprocess.run(command, cwd=folder, env=os.environ | path, check=True)

        source = f"git+{ROOT.as_uri()}"
        if kind == "wheel":  # from a copy, so that no earlier build's files get in
            left_out = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")
            shutil.copytree(ROOT, folder / "source", ignore=left_out)
            run("pip", "wheel", "--quiet", "--no-deps", folder / "source")
            shutil.rmtree(folder / "source")
            (source,) = folder.glob("*.whl")
        with suppress(subprocess.CalledProcessError):
            run("pip", "install", "--quiet", "--no-compile", "pip", *requirements)
        run("pip", "install", "--quiet", "--no-compile", source)
        run("python", "-c", SHIPPED)
        run("hf-hybrid-spec", *DEMO)


if __name__ == "__main__":
    main(*sys.argv[1:])
