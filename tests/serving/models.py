"""A tiny chat model with a token for each byte, and plain decoding of it."""

import functools

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests import tiny

TEMPLATE = "{% for each in messages %}[{{ each.role[0] }}]{{ each.content }}{% endfor %}[a]"
TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
EOS, VOCAB, CONTEXT = 2, 264, 4096
ENDLESS = {"max_tokens": CONTEXT, "logit_bias": {str(EOS): -100}}


def tokenizer(template=TEMPLATE, has_tags=False):
    tokens = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    made = transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special)
    made.add_tokens(list(TAGS) * has_tags)
    made.chat_template = template
    return made


@functools.cache
def model(architecture="llama"):
    """It writes only printable ASCII, unless it is made to write something else."""
    sizes = {"vocab_size": VOCAB, "eos_token_id": EOS, "max_position_embeddings": CONTEXT}
    made, printable = tiny.build(architecture, **sizes), "".join(map(chr, range(32, 127)))
    others = sorted(set(range(VOCAB)) - set(tokenizer().encode(printable)))
    with torch.no_grad():
        made.lm_head.weight[others] = 0
        made.lm_head.weight *= 3
    return made


def saved(folder, architecture="llama", **options):
    model(architecture).save_pretrained(folder)
    tokenizer(**options).save_pretrained(folder)
    return folder


def plain(prompt, length=40, architecture="llama", **options):
    """`prompt` is a user's message, unless it begins with a role."""
    byte_tokenizer = tokenizer()
    ids = torch.tensor([byte_tokenizer.encode(prompt if prompt[0] == "[" else f"[u]{prompt}[a]")])
    output = model(architecture).generate(ids, max_new_tokens=length, **options)
    return byte_tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)
