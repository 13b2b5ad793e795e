import re
import subprocess
import sys

import pytest

from hf_hybrid_spec.cli.demo import coloured
from tests import tiny


def test_help_does_not_import_pytorch():
    program = (
        "import sys; from hf_hybrid_spec.cli.main import parser; parser().print_help();"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    assert "demo" in subprocess.check_output([sys.executable, "-c", program], text=True)


def test_generate_streams_the_plain_answer(run, model, model_folder):
    result = run("generate", "--model", model_folder, "--max-new-tokens", 40, "hello")
    tokenizer = tiny.tokenizer()
    plain = model.generate(**tokenizer("hello", return_tensors="pt"), max_new_tokens=40)
    assert result.out == tokenizer.decode(plain[0, 5:], skip_special_tokens=True) + "\n"
    assert "40 new tokens in" in result.err


def test_generate_drafts_from_a_prediction_file(run, model_folder, tmp_path):
    arguments = "generate", "--model", model_folder, "--max-new-tokens", 40, "hello"
    (tmp_path / "old.txt").write_text(answer := run(*arguments).out, "utf-16")
    result = run(*arguments, "--prediction", "old.txt")
    assert result.out == answer
    assert int(re.search(r"prediction +\d+ +(\d+)", result.err)[1]) > 5


def test_demo_checks_the_outputs(run, model_folder):
    result = run("demo", "--model", model_folder, "--max-new-tokens", 20)
    assert "4 of 4 outputs equal" in result.out
    assert "Speed-up" in result.out


def test_demo_colours_each_token_by_its_source():
    tokenizer = tiny.tokenizer()
    text = coloured(tokenizer, tokenizer.encode("abc"), ["suffix", "model", "recycled"])
    spans = [(text.plain[span.start : span.end], span.style) for span in text.spans]
    assert spans == [("a", "green"), ("b", "magenta"), ("c", "cyan")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", " "], "prompt is empty"),
        (["generate", "x" * 3000], "this model takes 1 to 2047"),
        (["generate", "--device", "abacus", "hi"], "--device 'abacus'"),
        (["generate", "--assistant", "./missing", "hi"], "--assistant './missing'"),
        (["generate", "--predictor", ".", "hi"], "Cannot load a `predictor`"),
        (["generate", "--prediction", "missing.py", "hi"], "missing.py"),
        (["generate", "--prompts", "a", "--output", "b", "--prediction", "c"], "give each row"),
        (["bench", "--prompts", "missing.jsonl"], "missing.jsonl"),
        (["bench", "--methods", "magic"], "Unknown method 'magic'"),
        (["bench", "--methods", "model"], "needs --assistant"),
        (["bench", "--traces", "any.jsonl"], "needs --cost"),
        (["bench", "--output", "table.csv"], "must end in .json"),
    ],
)
def test_a_mistake_gets_one_clear_error(run, model_folder, arguments, message):
    assert message in run(*arguments, "--model", model_folder, status=1).err
