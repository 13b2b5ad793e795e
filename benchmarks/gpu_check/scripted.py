"""A random Llama that does all its work, and then chooses what a recorded model chose.

It needs no hook, and its choice depends only on the text. So it compiles, it can be recorded as a
graph, its prefixes can be reused, and every decoding method runs it unchanged.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from hf_hybrid_spec.data.traces import Trace
from hf_hybrid_spec.target import provenance
from hf_hybrid_spec.target.inputs import CACHE_KEYWORDS

EIGHT_B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
EIGHT_B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
TINY = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 49216}
ROWS, TOP = 32, 8
provenance.TRUSTED.add(__name__.partition(".")[0])  # this forward leaves the masks alone
_SURE, _LEAST = 15.0, 1e-3  # the logit of a probability of 1; even the least is above random ones


class Locator(nn.Module):
    """A last layer, which finds the recorded text that each token is on, and how long ago it left.

    It looks back along a token's own text by the model's attention, with two layers of the cache.
    """

    is_causal = True

    def __init__(self, config: LlamaConfig, texts: Tensor) -> None:
        super().__init__()
        self.config, self.first_layer = config, config.num_hidden_layers - 2
        self.register_buffer("texts", texts)

    def forward(self, states: Tensor, *, script: dict[str, Tensor], **inputs: Any) -> Tensor:
        positions = inputs["position_ids"].expand_as(script["ids"])
        recorded = self.texts.T[positions.clamp(max=self.texts.shape[1] - 1)]
        differs = (recorded != script["ids"][:, :, None]).to(states.dtype)
        least, script["rows"] = self._mean(differs, self.first_layer, inputs).min(2)
        is_astray = (least > 0)[:, :, None].expand_as(differs).to(states.dtype).contiguous()
        astray_share = self._mean(is_astray, self.first_layer + 1, inputs)[:, :, 0].float()
        script["reach"] = positions - (astray_share * (positions + 1)).round().long()
        return states

    def _mean(self, values: Tensor, layer: int, inputs: dict[str, Any]) -> Tensor:
        """For each token, the mean of `values` [rows, tokens, size] over its text."""
        values = values[:, None]
        queries = keys = torch.zeros_like(values)
        for name in CACHE_KEYWORDS:
            if inputs.get(name) is not None:
                keys, values = inputs[name].update(keys, values, layer)
        attention = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, None)
        means, _ = attention(self, queries, keys, values, inputs["attention_mask"], scaling=1.0)
        return means[:, :, 0]


class Scripted(LlamaForCausalLM):
    """Along a recorded text it gives the recorded top tokens. Off that text it gives those of the
    token's last place before it strayed, if any, so a wrong guess tells nothing of what follows.
    """

    @classmethod
    def build(
        cls, sizes: dict[str, int], traces: list[Trace], device: str, dtype: Any
    ) -> "Scripted":
        end, layers = sizes["vocab_size"] - 1, sizes["num_hidden_layers"]
        settings = {"eos_token_id": end, "pad_token_id": end, "max_position_embeddings": 2**17}
        config = LlamaConfig(**sizes | settings | {"num_hidden_layers": layers + 2})
        shape = len(traces), max(len(trace.prompt_ids) + len(trace.output_ids) for trace in traces)
        torch.manual_seed(0)
        with torch.device(device):
            model = cls._from_config(config, dtype=dtype)
            del model.model.layers[-2:]
            model.model.layers.append(Locator(model.config, torch.full(shape, -1)))
            # These have one more place, at the start, which stands for none.
            model.register_buffer("top_ids", torch.arange(TOP).repeat(shape[0], shape[1] + 1, 1))
            model.register_buffer("top_logits", torch.zeros_like(model.top_ids, dtype=dtype))
        for row, trace in enumerate(traces):
            model._learn(row, trace)
        return model.eval()

    def output_of(self, trace: Trace) -> list[int]:
        """It ends with our EOS."""
        return [*trace.output_ids[:-1], self.config.eos_token_id]

    def _learn(self, row: int, trace: Trace) -> None:
        output = self.output_of(trace)
        text, top = trace.prompt_ids + output, functools.partial(_top, self.config.eos_token_id)
        tops = [{}] * (len(trace.prompt_ids) - 1) + (trace.tops() or [{}] * len(output))
        ids, logits = zip(*map(top, text[1:], tops), strict=True)
        self.model.layers[-1].texts[row, : len(text) - 1] = torch.tensor(text[:-1])
        self.top_ids[row, 1 : len(text)] = torch.tensor(ids)
        self.top_logits[row, 1 : len(text)] = torch.tensor(logits)

    @functools.wraps(LlamaForCausalLM.forward)
    def forward(self, **inputs: Any) -> Any:
        script = {"ids": inputs["input_ids"]}
        output = super().forward(**inputs, script=script)
        kept = inputs.get("logits_to_keep", 0)
        kept = slice(-kept, None) if isinstance(kept, int) else kept
        ids, rows, reach = (script[name][:, kept] for name in ("ids", "rows", "reach"))
        texts = self.model.layers[-1].texts[rows]
        places = torch.arange(texts.shape[2], device=ids.device)
        is_same = (texts == ids[:, :, None]) & (places <= reach[:, :, None])
        found = rows, ((places + 1) * is_same).amax(2)
        top_logits = self.top_logits[found].to(output.logits.dtype)
        output.logits = output.logits.scatter(2, self.top_ids[found], top_logits)
        return output


def _top(end: int, token: int, shares: dict[int, float]) -> tuple[list[int], list[float]]:
    """`token` leads by more than bfloat16 can round away. Spare places go to unused ids."""
    others = {id: share for id, share in shares.items() if id != token}
    ids = [token, *others, *range(end - TOP, end)][:TOP]
    best = _SURE + math.log(max(shares.values(), default=1.0)) + 0.125
    rest = [_SURE + math.log(max(share, _LEAST)) for share in others.values()]
    return ids, [best, *rest, *[0.0] * TOP][:TOP]
