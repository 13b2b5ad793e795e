"""A model so small that the chance of every whole output can be worked out by enumeration."""

import torch
from scipy.stats import chisquare

from tests import tiny

VOCAB, STEPS, TEMPERATURE = 4, 4, 1.3
PROMPT = torch.tensor([[2, 3, 1, 2, 3, 2, 2]])


def model():
    return tiny.shared(vocab_size=VOCAB)


@torch.no_grad()
def chances(language_model, endings):
    """[endings, their length + 1, vocab]: the next token's, before and after each of theirs."""
    logits = language_model(torch.cat([PROMPT.expand(len(endings), -1), endings], 1)).logits
    return (logits[:, PROMPT.shape[1] - 1 :].double() / TEMPERATURE).softmax(2)


def sample(generator, calls, rows, **options):
    options |= {"do_sample": True, "temperature": TEMPERATURE, "max_new_tokens": STEPS}
    options |= {"num_return_sequences": rows, "attention_mask": torch.ones_like(PROMPT)}
    drawn, accepted = [], 0
    torch.manual_seed(0)
    for _ in range(calls):
        drawn.append(model().generate(PROMPT, **options, candidate_generator=generator)[:, -STEPS:])
        accepted += generator.last_stats.accepted.total()
    assert accepted > 0.2 * calls * rows
    return torch.cat(drawn)


def p_value(drawn):
    endings = torch.cartesian_prod(*[torch.arange(VOCAB)] * STEPS)
    counts = (drawn[:, None] == endings).all(2).sum(0)
    expected = len(drawn) * chances(model(), endings).gather(2, endings[:, :, None]).prod(1)[:, 0]
    rare = expected < 5
    pooled = [torch.cat([x[~rare], x[rare].sum(0, True)]).double() for x in (counts, expected)]
    return chisquare(*pooled).pvalue
