import json
from types import SimpleNamespace

import pytest

from hf_hybrid_spec.cli.main import main


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Run the command in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")

    def run(*arguments, status=0):
        got = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert got == status, err
        return SimpleNamespace(out=out, err=err)

    return run


@pytest.fixture
def prompt_file(tmp_path):
    def write(name, *texts):
        path = tmp_path / f"{name}.jsonl"
        rows = [{"prompt": text, "max_new_tokens": 60} for text in texts]
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    return write
