"""What the server refuses, it refuses by name and in the protocol's own shape."""

import json

import pytest

from hf_hybrid_spec.serving import limits
from tests.serving import models
from tests.serving.harness import KEY, text_of, user, wait_until

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
SOUND = {"messages": user("hi"), "prompt": "hi", "input": "hi", "max_tokens": 3}
TOOL = {"type": "function", "function": {"name": "a", "parameters": {"not": {}}, "strict": True}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def schema(content):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": content, "strict": True}}


BAD = {
    CHAT: {
        "model": ["another", 5],
        "messages": [
            *([], "hi", [{"content": "no role"}], [5], user([{"role": "user", "content": 5}])),
            *(user(""), user("x" * 5000), user([{"role": "user", "content": [IMAGE]}])),
            [{"role": "user", "content": [{"type": "text", "text": 5}]}],
            [{"role": "assistant", "tool_calls": [5]}],
            user("a") * (limits.MESSAGES + 1),
        ],
        "max_tokens": [0, "many"],
        "temperature": [-1, "hot"],
        "top_p": [2],
        "top_k": [-2],
        "min_p": [2],
        "n": [0, 129],
        "frequency_penalty": [-3],
        "presence_penalty": [3],
        "stop": [[1], ["a"] * 65, "a" * 1001],
        "seed": [2**70],
        "logit_bias": [{"5000": 1}, {"-1": 1}, {"a": 1}],
        "top_logprobs": [2, 21],
        "prediction": [{"content": 5}, "a" * (limits.PREDICTION_CHARACTERS + 1)],
        "response_format": [
            *({"type": "xml"}, {"type": "json_schema"}, schema({"type": "text"})),
            *(schema({"$ref": "#/nowhere"}), schema({"type": "array", "uniqueItems": True})),
            *(schema({}), schema({"city": "string"}), schema({"$ref": "#"})),
            schema({"description": "a" * limits.FIELD_CHARACTERS}),
        ],
        "tools": [[{"type": "function"}], [{"type": "custom"}], [TOOL], [{"tools": 5}]],
        "tool_choice": ["required", "any", {}, {"type": "function", "function": {"name": "a"}}],
        "functions": [[{"name": "a"}]],
        "audio": [{}],
        "modalities": [["audio"]],
        "cache_salt": [""],
        "chat_template_kwargs": [{"chat_template": "x"}, {"eos_token": "x"}, {"padding": True}],
        "grammar": ['root ::= "yes"'],
        "guided_grammar": ['start: "yes"'],
        "guided_choice": [[], "yes", [1]],
        "guided_regex": ["(", 5],
        "guided_json": [{"city": "string"}, "{"],
        "structured_outputs": [{"grammar": "x"}, {"regex": "a", "choice": ["a"]}, "a"],
        "allowed_token_ids": [[5]],
        "bad_words": [["no"]],
        "min_tokens": [-1, 4],
        "stop_token_ids": [[models.VOCAB]],
        "generation_config": [
            *("{", "[1]", '{"custom_generate": "x"}', '{"candidate_generator": 1}'),
            *('{"max_new_tokens": 0}', '{"no_repeat_ngram_size": "a"}', '{"num_beams": "a"}'),
            '{"eos_token_id": "a"}',
            *({"assistant_early_exit": 1}, {"assistant_ensemble_weight": 0.5}, {"use_mtp": True}),
            *({"cache_implementation": "static"}, {"use_cache": False}, {"guidance_scale": 2}),
            *({"prompt_lookup_num_tokens": 9}, {"output_attentions": True}),
            *({"num_return_sequences": 2}, {"num_beams": limits.BEAMS + 1}),
            *({"suppress_tokens": [models.VOCAB]}, {"sequence_bias": [[[5, -1], 1.0]]}),
        ],
    },
    TEXT: {
        "prompt": [None, "", [], [[]], [models.VOCAB], ["a", 5], [1.5], ["a"] * 129],
        "suffix": ["end"],
        "best_of": [2],
    },
    RESPONSES: {
        "input": [None, [], [{"type": "item_reference"}], [{"type": "function_call"}]],
        "previous_response_id": ["resp_1"],
        "background": [True],
        "text": [{"format": {"type": "json_schema"}}],
    },
    MESSAGES: {
        "messages": [[{"role": "user"}], [{"role": "user", "content": [{"type": "document"}]}]],
        "tool_choice": [{"type": "any"}, {"type": "some"}, {}],
        "stop_sequences": ["a"],
        "output_config": [{"format": 5}],
    },
}


@pytest.mark.parametrize(("path", "name"), [(path, name) for path in BAD for name in BAD[path]])
def test_a_bad_field(server, path, name):
    sound = {key: value for key, value in SOUND.items() if key != "prompt" or path == TEXT}
    for value in BAD[path][name]:
        for stream in False, True:
            status, text = server.raw("POST", path, sound | {name: value, "stream": stream})
            assert status == 400, (str(value)[:80], text[:300])
            error = (body := json.loads(text))["error"]
            assert f"`{name}`" in error["message"] and error["type"] == "invalid_request_error"
            assert body["type"] == "error" if path == MESSAGES else error["param"] == name


@pytest.mark.parametrize("body", ["", "{", "[]", '{"a": NaN}', '{"a": "\\ud800"}', "[" * 10**5])
def test_a_body_that_is_no_json_object(server, body):
    status, text = server.raw("POST", CHAT, body)
    assert status == 400 and "JSON" in text


def test_the_key(server):
    for headers in {}, {"x-api-key": "wrong"}, {"authorization": "Bearer é".encode()}:
        for method, path in ("POST", CHAT), ("POST", MESSAGES), ("GET", "/metrics"):
            status, text = server.raw(method, path, headers=headers)
            assert (status, json.loads(text)["error"]["type"]) == (401, "authentication_error")
    assert server.raw("GET", "/v1/models", headers={"authorization": f"Bearer {KEY}"})[0] == 200
    assert server.raw("GET", "/health", headers={}) == (200, '{"status":"ok"}')
    assert json.loads(server.raw("GET", "/nowhere")[1])["error"]["type"] == "not_found_error"


def test_a_large_body_is_refused_unread(server, monkeypatch):
    headers = {"x-api-key": KEY, "content-length": str(limits.BODY_BYTES + 1)}
    assert server.raw("POST", CHAT, headers=headers)[0] == 413
    monkeypatch.setattr(limits, "BODY_BYTES", 100)
    assert server.raw("POST", CHAT, iter([b" " * 60] * 2))[0] == 413


@pytest.mark.parametrize(("length", "most"), [(3_000_000, 0), (130_000, 2**16)])
def test_a_long_prompt_is_hardly_tokenized(server, monkeypatch, length, most):
    tokenizer, seen = server.served.tokenizer, []
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda t, **k: seen.append(len(t)) or encode(t, **k))
    status, text = server.raw("POST", CHAT, {"messages": user("x" * length)})
    assert (status, json.loads(text)["error"]["code"]) == (400, "context_length_exceeded")
    assert sum(seen) == most


def test_a_full_queue(server, monkeypatch):
    monkeypatch.setattr(limits, "WAITING_ANSWERS", 2)
    connection = server.send("POST", CHAT, SOUND | models.ENDLESS | {"n": 6})
    wait_until(lambda: server.metric("hf_hybrid_spec_waiting_answers") == 2)
    status, text = server.raw("POST", MESSAGES, SOUND)
    assert (status, json.loads(text)["error"]["type"]) == (429, "rate_limit_error")
    connection.close()
    wait_until(lambda: server.metric("hf_hybrid_spec_running_answers") == 0)
    assert text_of(server.chat("hi")) == models.plain("hi")
