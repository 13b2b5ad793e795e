"""Between text and tokens, in the form of vLLM's routes."""

from pydantic import BaseModel

from hf_hybrid_spec.hf.errors import RequestError
from hf_hybrid_spec.serving import limits
from hf_hybrid_spec.serving.chat import ChatBody
from hf_hybrid_spec.serving.fields import Json
from hf_hybrid_spec.serving.served import Served


class _TextToTokenize(BaseModel):
    prompt: str
    add_special_tokens: bool = True


class _TokensToSpell(BaseModel):
    tokens: list[int]


def tokenize(served: Served, given: Json) -> Json:
    """A `prompt`, or `messages` as a chat completion would send them to the model."""
    if "messages" in given:
        (prompt,) = ChatBody.read(given, served).prompts(served)
        if prompt.unread is not None:
            raise RequestError("messages", "only text can be tokenized")
        tokens = prompt.ids
    else:
        body = _TextToTokenize.model_validate(given)
        if len(body.prompt) > limits.TOKENIZED:
            raise RequestError("prompt", f"it may have at most {limits.TOKENIZED:,} characters")
        options = {"add_special_tokens": body.add_special_tokens, "verbose": False}
        tokens = served.tokenizer.encode(body.prompt, **options)
    return {"count": len(tokens), "max_model_len": served.context, "tokens": tokens}


def detokenize(served: Served, given: Json) -> Json:
    tokens = _TokensToSpell.model_validate(given).tokens
    if len(tokens) > limits.TOKENIZED:
        raise RequestError("tokens", f"there may be at most {limits.TOKENIZED:,}")
    served.vocabulary.check_tokens("tokens", tokens)
    return {"prompt": served.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)}


def tokenizer_info(served: Served) -> Json:
    names = "bos_token", "eos_token", "pad_token", "chat_template"
    return {name: getattr(served.tokenizer, name, None) for name in names}
