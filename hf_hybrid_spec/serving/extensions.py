"""The fields that vLLM, SGLang and llama.cpp add to the protocols. Each is enforced or refused."""

from collections.abc import Callable
from typing import Any

from hf_hybrid_spec.data.messages import parsed
from hf_hybrid_spec.hf.constraint import answer_rule, choice_rule, regex_rule
from hf_hybrid_spec.hf.errors import RequestError, blaming

# Fields that would change the answer, each with the values that ask for nothing, besides null.
REFUSED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("grammar", "guided_grammar", "ebnf", "structural_tag"), ("",)),
    **dict.fromkeys(("guided_whitespace_pattern", "chat_template"), ("",)),
    **dict.fromkeys(("allowed_token_ids", "truncate_prompt_tokens", "prompt_logprobs"), ()),
    **dict.fromkeys(("bad_words", "logits_processors", "documents", "lora"), ([],)),
    **dict.fromkeys(("use_beam_search", "include_stop_str_in_output"), (False,)),
    **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range"), (0,)),
    **dict.fromkeys(("typical_p", "repeat_penalty", "length_penalty"), (1,)),
    "continue_final_message": (False,),
    "add_generation_prompt": (True,),
    "skip_special_tokens": (True,),
    "mm_processor_kwargs": ({},),
    "top_n_sigma": (-1, 0),
    "n_probs": (0,),
}


def _schema_rule(schema: Any) -> str:
    return answer_rule(parsed(schema))


def _object_rule(is_asked: Any) -> str:
    return answer_rule({"type": "object"})


_RULES: dict[str, Callable[[Any], str]] = {
    "json": _schema_rule,
    "json_object": _object_rule,
    "regex": regex_rule,
    "choice": choice_rule,
}
_STRUCTURED = "structured_outputs"
_KINDS = {
    "guided_json": "json",
    "json_schema": "json",
    "guided_regex": "regex",
    "regex": "regex",
    "guided_choice": "choice",
}
CONSTRAINTS = (_STRUCTURED, *_KINDS)


def constraint_rules(body: dict[str, Any]) -> dict[str, str]:
    """Map each field of `body` that constrains the answer to its rule, in Lark's syntax."""
    asked = [(name, kind, body[name]) for name, kind in _KINDS.items() if name in body]
    structured = body.get(_STRUCTURED) or {}
    with blaming(_STRUCTURED):
        asked += [(_STRUCTURED, kind, value) for kind, value in structured.items()]
    rules = {}
    for name, kind, value in asked:
        if value is None or value is False:
            continue
        if kind not in _RULES:
            raise RequestError(name, f"`{kind:.40}` is not supported; use {', '.join(_RULES)}")
        if name in rules:
            raise RequestError(name, "it may hold only one constraint")
        with blaming(name):
            rules[name] = _RULES[kind](value)
    return rules
