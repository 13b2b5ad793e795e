from itertools import chain, repeat

import pytest
import torch

from hf_hybrid_spec.hf.jobs import JobMaker
from tests.serving import harness, models


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with harness.in_thread(models.saved(tmp_path_factory.mktemp("served"))) as clients:
        yield clients


@pytest.fixture
def script(monkeypatch):
    """`script(server, text)` makes the model want to write that text, and then to stop.

    Several texts answer one request each, and the last any further ones. A grammar still has the
    last word. `script.prompts` are the texts that the model was given.
    """
    make = JobMaker.__call__

    def use(server, *texts):
        tokenizer = server.served.tokenizer
        replies = chain(texts, repeat(texts[-1]))

        def scripted(self, prompt, budget, arguments, **options):
            tokens = [*tokenizer.encode(next(replies)), models.EOS]

            def prefer(ids, scores):
                token = tokens[min(ids.shape[1] - len(prompt), len(tokens) - 1)]
                return scores.index_fill(1, torch.tensor(token), 1e3)

            use.prompts.append(tokenizer.decode(prompt))
            arguments.processors.insert(0, prefer)
            return make(self, prompt, budget, arguments, **options)

        monkeypatch.setattr(JobMaker, "__call__", scripted)

    use.prompts = []
    return use
