"""Codex and lm-eval, as their registries have them, against a server on the loopback."""

import os
import shutil
import subprocess

import pytest
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI

from tests import tiny
from tests.dialects import round_trip
from tests.dialects.templates import TEMPLATES
from tests.serving import models
from tests.serving.conftest import script  # noqa: F401
from tests.serving.harness import HOST, KEY, PATIENCE, in_thread

BEFORE = 'def greet():\n    return "helo"\n'
PATCH = """\
*** Begin Patch
*** Update File: greet.py
@@ def greet():
-    return "helo"
+    return "hello\\n"
*** End Patch
"""
NAME = "gpt-5.5"  # one for which Codex offers its patch tool
# Whatever would reach another host is off.
CODEX_CONFIG = """\
model = "{model}"
model_provider = "ours"
check_for_update_on_startup = false
web_search = "disabled"
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"

[features]
apps = false
plugins = false
remote_plugin = false
api_key_model_discovery = false
model_catalog_lookup = false
daemon_auto_start = false
daemon_updates = false
unbounded_connection_retries = false

[model_providers.ours]
name = "ours"
base_url = "{url}/v1"
env_key = "SERVER_KEY"
request_max_retries = 0
stream_max_retries = 0
"""


def run_codex(server, home, project, task):
    url = f"http://{HOST}:{server.port}"
    home.mkdir()
    (home / "config.toml").write_text(CODEX_CONFIG.format(url=url, model=server.model))
    settings = {"PATH": os.environ["PATH"], "HOME": home, "CODEX_HOME": home, "SERVER_KEY": KEY}
    settings |= {"ALL_PROXY": url, "HTTPS_PROXY": url, "NO_PROXY": HOST}  # nothing else gets out
    command = [shutil.which("codex"), "exec", "--skip-git-repo-check", "-s", "workspace-write"]
    return subprocess.run(
        [*command, task],
        cwd=project,
        env=settings,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )


@pytest.mark.parametrize("family", ["Qwen3.5", "Hermes"])
def test_codex_edits_a_file(tmp_path, script, family):  # noqa: F811
    template = round_trip.Template(TEMPLATES[family])
    template.tokenizer.save_pretrained(folder := tmp_path / "model")
    sizes = {"vocab_size": 300, "eos_token_id": models.EOS, "max_position_embeddings": 2**17}
    tiny.build(**sizes).save_pretrained(folder)
    (project := tmp_path / "project").mkdir()
    (project / "greet.py").write_text(BEFORE)

    def reply(text, calls):
        _, tokens = template.written(template.turn(round_trip.Tools()), "So.", text, calls)
        return template.tokenizer.decode(tokens)

    with in_thread(folder, name=NAME) as server:
        script(server, reply("", [("apply_patch", {"input": PATCH})]), reply("It is mended.", []))
        done = run_codex(server, tmp_path / "home", project, "Mend the typo in greet.py.")
        assert done.returncode == 0, done.stderr
        assert server.tokens("cached") > 1000
    assert (project / "greet.py").read_text() == BEFORE.replace("helo", "hello\\n"), done.stderr
    assert done.stdout.strip() == "It is mended."
    first, second = script.prompts
    assert "It follows this lark grammar" in first and "M greet.py" in second


def test_lm_eval_scores_and_generates_as_with_the_model_itself(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("NO_PROXY", HOST)
    folder = str(models.saved(tmp_path))
    pairs = [("The sky is", " blue"), ("One and one are", " two, or so")]
    scored = [Instance("loglikelihood", {}, pair, 0) for pair in pairs]
    asked = ("Once upon", {"until": ["~~"], "max_gen_toks": 12})
    generated = [Instance("generate_until", {}, asked, 0)]
    direct = HFLM(folder, device="cpu", dtype="float32")
    with in_thread(folder) as server:
        url = f"http://{HOST}:{server.port}/v1/completions"
        served = LocalCompletionsAPI(
            base_url=url, model=folder, tokenizer_backend="huggingface", batch_size=2
        )
        for ours, theirs in zip(
            served.loglikelihood(scored), direct.loglikelihood(scored), strict=True
        ):
            assert ours == (pytest.approx(theirs[0], abs=1e-3), theirs[1])
        assert served.generate_until(generated) == direct.generate_until(generated)
