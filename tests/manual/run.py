"""Runs every command and snippet of the manual, as written, in a fresh copy of the repository.

    python -m tests.manual.run [PAGE ...]

A page's blocks run in order, in one process and one folder. A server stays up until its page ends.
"""

import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted([*ROOT.glob("docs/*.md"), *ROOT.glob("model_cards/*.md")])]
ADDRESS = "127.0.0.1", 8000  # of the manual's servers
_BLOCK = re.compile(r"(?:^<!-- not run: ([^\n]+) -->\n)?^```(\w*)\n(.*?)^```$", re.S | re.M)


class Block(NamedTuple):
    excuse: str  # why it is not run, if the page says so
    language: str
    code: str


def blocks(page):
    return [Block(*groups) for groups in _BLOCK.findall(page.read_text(encoding="utf-8"))]


def serve(command, stack):
    socket.create_server(ADDRESS).close()  # this fails if the clients would reach another server
    server = stack.enter_context(subprocess.Popen(["bash", "-c", f"exec {command}"]))
    stack.callback(server.terminate)
    while server.poll() is None:
        with suppress(ConnectionRefusedError), socket.create_connection(ADDRESS):
            return
        time.sleep(0.5)
    raise RuntimeError(f"The server has ended: {command}")


def run_page(page):
    names = {"__name__": "snippet"}
    with ExitStack() as stack:
        for excuse, language, code in blocks(page):
            if excuse:
                continue
            if code.startswith("import ray"):  # a Ray that starts itself would contact other hosts
                from hf_hybrid_spec.bulk.cluster import connected

                stack.enter_context(connected(None))
            if language == "python":
                exec(compile(code, page.name, "exec"), names)
            elif code.startswith("hf-hybrid-spec serve"):
                serve(code, stack)
            elif language == "sh":
                subprocess.run(["bash", "-ec", code], check=True)


def passes(page):
    files = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1"}
    with tempfile.TemporaryDirectory() as folder:
        for name in filter(None, files):
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, Path(folder, name))
        with suppress(FileNotFoundError):  # saves compiling the same C code for each page
            shutil.copytree(ROOT / "build" / "native", Path(folder, "build", "native"))
        done = subprocess.run(
            [sys.executable, __file__, "--here", page],
            cwd=folder,
            env=os.environ | quiet | {"PATH": path, "PYTHONPATH": folder},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
    print(f"{page.name}: {'FAILED' if done.returncode else 'passed'}", flush=True)
    if done.returncode:
        print(done.stdout[-4000:], flush=True)
    return not done.returncode


def is_run(block):
    return block.language in ("python", "sh") and not block.excuse


if __name__ == "__main__":
    if sys.argv[1:2] == ["--here"]:
        run_page(Path(sys.argv[2]))
    else:
        chosen = [Path(name).absolute() for name in sys.argv[1:]] or PAGES
        results = [passes(page) for page in chosen if any(map(is_run, blocks(page)))]
        sys.exit(not all(results))
