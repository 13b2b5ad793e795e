"""Each field does what its protocol says, with plain decoding as the oracle."""

import json
import re
from collections import Counter

import openai
import pytest
import torch
from transformers import GenerationConfig

from tests.serving import models
from tests.serving.harness import text_of, user
from tests.serving.models import plain

both = pytest.mark.parametrize("stream", [False, True])


@both
def test_a_reply_is_plain_decodings_and_is_drafted_the_second_time(server, stream):
    assert text_of(server.chat(f"hi {stream}", stream=stream)) == plain(f"hi {stream}")
    before = server.tokens("drafted")
    assert text_of(server.chat(f"hi {stream}", stream=stream)) == plain(f"hi {stream}")
    assert server.tokens("drafted") - before > 20


def test_temperature_samples_on_a_greedy_checkpoint_and_a_seed_repeats(server):
    def sampled(**options):
        return text_of(server.chat("hi", temperature=1, **options))

    assert sampled(seed=1) == sampled(seed=1, stream=True) != sampled(seed=2) != plain("hi")
    assert sampled() != sampled()
    for options in {"top_p": 0}, {"top_k": 1}, {"min_p": 1}, {"temperature": 1e-40}:
        assert sampled(extra_body=options) == plain("hi"), options


def test_samples_follow_the_whole_distribution(server):
    """Transformers would keep only the 50 likeliest tokens."""
    replies = [server.chat("x", temperature=50, n=128, max_tokens=1, seed=n) for n in range(3)]
    assert [choice.index for choice in replies[0].choices] == [*range(128)]
    assert len({choice.message.content for reply in replies for choice in reply.choices}) > 60
    assert (replies[0].usage.prompt_tokens, replies[0].usage.completion_tokens) == (7, 128)


@both
def test_a_stop_text_is_left_out(server, stream):
    whole = plain("stop me")
    stops = [whole[25:28], whole[10:14], whole[2:4] + "\0"]
    reply = server.chat("stop me", stop=stops, stream=stream)
    assert text_of(reply) == whole[: whole.index(stops[1])]
    assert text_of(server.chat("stop me", stop=whole[-2:] + "\0", stream=stream)) == whole
    assert stream or (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("stop", 14)


def test_the_penalties_count_only_the_answer(server):
    def penalties(ids, scores):
        for token, count in Counter(ids[0, len("[u]aaaa[a]") :].tolist()).items():
            scores[0, token] -= 1.5 * count + 0.75
        return scores

    expected = plain("aaaa", logits_processor=[penalties])
    assert text_of(server.chat("aaaa", frequency_penalty=1.5, presence_penalty=0.75)) == expected
    assert expected != plain("aaaa") == text_of(server.chat("aaaa", frequency_penalty=0))


def test_logit_bias(server):
    (token,) = models.tokenizer().encode("z")
    assert text_of(server.chat("hi", logit_bias={str(token): 100})) == "z" * 40
    assert text_of(server.chat("hi", logit_bias={})) == plain("hi")
    assert text_of(server.chat("hi", logit_bias={"0": -5})) == plain("hi")


@both
def test_logprobs(server, stream):
    reply = server.chat("hi", logprobs=True, top_logprobs=3, max_tokens=12, stream=stream)
    choices = [choice for chunk in (reply if stream else [reply]) for choice in chunk.choices]
    entries = [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content]
    assert "".join(entry.token for entry in entries) == plain("hi", 12)
    ids = torch.tensor([models.tokenizer().encode("[u]hi[a]" + plain("hi", 11))])
    expected = models.model()(ids).logits[0, -12:].log_softmax(1).topk(3).values
    found = [[top.logprob for top in entry.top_logprobs] for entry in entries]
    assert torch.allclose(torch.tensor(found), expected, atol=1e-3)
    assert all(entry.logprob == entry.top_logprobs[0].logprob for entry in entries)


@both
def test_characters_of_several_tokens_and_outer_space_arrive_whole(server, script, stream):
    script(server, text := " naïve 漢字 🙂 \n")
    assert text_of(server.chat("hi", stream=stream)) == text
    entries = server.chat("hi", logprobs=True).choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == text


@pytest.mark.parametrize("has_parts", [False, True])
def test_a_prediction_is_drafted_and_counted(server, has_parts):
    content = answer = plain(prompt := f"predict {has_parts}")
    if has_parts:
        content = [{"type": "text", "text": text} for text in (answer[:9], answer[9:])]
    reply = server.chat(prompt, prediction={"type": "content", "content": content})
    details = reply.usage.completion_tokens_details
    assert text_of(reply) == answer
    assert 25 < details.accepted_prediction_tokens == 40 - details.rejected_prediction_tokens


def test_a_stream_ends_with_its_usage(server):
    chunks = [*server.chat("hi", stream=True, stream_options={"include_usage": True})]
    assert chunks[0].choices[0].delta.role == "assistant"
    assert chunks[-2].choices[0].finish_reason == "length"
    assert (chunks[-1].choices, chunks[-1].usage.total_tokens) == ([], 48)
    body = {"messages": user("hi"), "stream": True, "max_tokens": 2}
    assert server.raw("POST", "/v1/chat/completions", body)[1].endswith("data: [DONE]\n\n")


def test_prompts_of_every_form(server):
    texts = ["[one]", "[two]"]
    ids = [models.tokenizer().encode(text) for text in texts]
    for prompt, count in (texts[0], 1), (ids[0], 1), (texts, 2), (ids, 2):
        reply = server.complete(prompt, n=2, echo=True, temperature=0)
        expected = [text + plain(text) for text in texts[:count] for _ in range(2)]
        assert [choice.text for choice in reply.choices] == expected
        assert reply.usage.prompt_tokens == 5 * count


def test_a_streamed_completion_with_logprobs(server):
    """The client's type has no place for the null `finish_reason` that the protocol has."""
    body = {"prompt": "[one]", "max_tokens": 9, "logprobs": 2, "stream": True}
    lines = server.raw("POST", "/v1/completions", body)[1].split("\n\n")[:-2]
    choices = [json.loads(line.removeprefix("data: "))["choices"][0] for line in lines]
    assert "".join(choice["text"] for choice in choices) == plain("[one]", 9)
    assert [place for choice in choices for place in choice["logprobs"]["text_offset"]] == [
        *range(9)
    ]
    assert choices[-1]["finish_reason"] == "length"


@pytest.mark.parametrize(
    "settings",
    [{"no_repeat_ngram_size": 1}, {"repetition_penalty": 3.0}, {"num_beams": 3}, {"top_k": 5}],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::hf_hybrid_spec.FallbackWarning")
def test_the_generation_config_of_transformers(server, settings):
    given = json.dumps(settings | {"max_new_tokens": 20})
    reply = server.chat("hi", max_tokens=None, extra_body={"generation_config": given})
    assert text_of(reply) == plain("hi", 20, **settings)


def test_the_models_name_and_unlisted_fields(server):
    echoed = server.chat("hi").model
    assert [model.id for model in server.openai.models.list()] == [echoed] == [server.model]
    assert [model.id for model in server.anthropic.models.list()] == [echoed]
    assert server.openai.models.retrieve(echoed).id == echoed
    assert server.raw("GET", "/v1/models/another")[0] == 404
    reply = server.chat("hi", model=echoed, extra_body={"client_metadata": {"a": 1}})
    assert text_of(reply) == plain("hi")


def test_the_context_ends_an_answer(server):
    reply = server.complete([5] * (models.CONTEXT - 3), **models.ENDLESS)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (3, "length")


@both
def test_responses(server, stream):
    parts = [{"type": "input_text", "text": "hi"}]
    expected = plain("[s]be brief[u]hi[a]")
    for given in "hi", parts, [{"role": "user", "content": parts}]:
        asked = {"model": server.model, "instructions": "be brief", "max_output_tokens": 40}
        response = server.openai.responses.create(input=given, stream=stream, **asked)
        if stream:
            events = [*response]
            assert [event.sequence_number for event in events] == [*range(len(events))]
            assert (
                "".join(event.delta for event in events if "text.delta" in event.type) == expected
            )
            response = events[-1].response
        assert (response.output_text, response.status) == (expected, "incomplete")
        assert response.usage.total_tokens == 59


def test_anthropic_messages(server):
    asked = {"model": server.model, "system": [{"type": "text", "text": "be brief"}]}
    asked["messages"], whole = user("hi"), plain("[s]be brief[u]hi[a]")
    assert server.anthropic.messages.count_tokens(**asked).input_tokens == 19
    asked |= {"max_tokens": 40, "stop_sequences": [whole[20:24]]}
    with server.anthropic.messages.stream(**asked) as stream:
        streamed = stream.get_final_message()
    for message in streamed, server.anthropic.messages.create(**asked):
        assert [block.text for block in message.content] == [whole[:20]]
        assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", whole[20:24])
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == 19
        assert message.usage.output_tokens == 24
    asked |= {"messages": [*user("hi"), {"role": "assistant", "content": "So"}], "max_tokens": 5}
    message = server.anthropic.messages.create(**asked)
    assert message.content[0].text == plain("[s]be brief[u]hi[a]So", 5)
    assert message.stop_reason == "max_tokens"


def test_a_billing_line_does_not_defeat_reuse(server):
    for value in "a1b2c", "9f8e7":
        line = f"x-anthropic-billing-header: cc_version=2.1; cch={value};"
        system = [{"type": "text", "text": text} for text in (line, "Be helpful. " * 30)]
        asked = {"model": server.model, "max_tokens": 1, "messages": user(value)}
        usage = server.anthropic.messages.create(system=system, **asked).usage
    assert usage.cache_read_input_tokens > 400 > usage.input_tokens


def test_a_salt_keeps_prefixes_and_history_apart(server):
    def ask(salt):
        before, prompt = server.tokens("drafted"), "a secret of some length. " * 5
        reply = server.chat(prompt, extra_body={"cache_salt": salt})
        assert text_of(reply) == plain(prompt)
        return reply.usage.prompt_tokens_details.cached_tokens, server.tokens("drafted") - before

    first, again, other, none = ask("one"), ask("one"), ask("two"), ask(None)
    assert again[0] > 120 and again[1] > 30 > first[1]
    assert first[0] == other[0] == none[0] == 0
    assert other[1] < 30 and none[1] < 30


def test_a_whole_generation_config_is_taken_if_it_asks_for_nothing_else(server):
    """That is what Transformers' own chat client sends."""
    config = GenerationConfig.from_pretrained(server.model, max_new_tokens=20)
    for use_diff in True, False:
        given = {"generation_config": config.to_json_string(use_diff)}
        assert text_of(server.chat("hi", max_tokens=None, extra_body=given)) == plain("hi", 20)


def test_settings_that_two_fields_give_both_count(server):
    whole, (z,), (y,) = plain("both"), *map(models.tokenizer().encode, "zy")
    given = {
        "generation_config": {"stop_strings": [whole[5:9]], "max_length": len("[u]both[a]") + 30}
    }
    assert text_of(server.chat("both", stop="\0", extra_body=given)) == whole[:5]
    del given["generation_config"]["stop_strings"]
    assert text_of(server.chat("both", max_tokens=None, extra_body=given)) == whole[:30]
    given = {"generation_config": {"sequence_bias": [[[z, y], 500.0]]}}
    assert text_of(server.chat("hi", logit_bias={str(z): 100}, extra_body=given)) == "zy" * 20


@pytest.mark.parametrize(
    ("asked", "pattern"),
    [
        ({"structured_outputs": {"choice": ["yes.", "né/e"], "regex": None}}, r"yes\.|né/e"),
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"structured_outputs": {"regex": r"\d{2}/[a-c]{3}"}}, r"\d{2}/[a-c]{3}"),
        ({"guided_regex": "[xy]{4}"}, "[xy]{4}"),
        ({"structured_outputs": {"json": {"enum": [17]}}}, "17"),
        ({"guided_json": '{"type": "boolean"}'}, "true|false"),
        ({"json_schema": {"type": "null"}}, "null"),
    ],
)
def test_the_constraints_of_vllm_and_llama_cpp(server, asked, pattern):
    assert re.fullmatch(pattern, text_of(server.chat("hi", extra_body=asked)))
    assert re.fullmatch(pattern, server.complete("hi", extra_body=asked).choices[0].text)
    for more in {"min_tokens": 9}, {"ignore_eos": True}, {"regex": "other"}:
        with pytest.raises(openai.BadRequestError, match="constraint"):
            server.chat("hi", extra_body=asked | more)


def test_an_answer_goes_on_past_its_end_if_asked(server):
    def ask(**fields):
        reply = server.chat("hi", logit_bias={str(models.EOS): 100}, extra_body=fields)
        return text_of(reply), reply.usage.completion_tokens, reply.choices[0].finish_reason

    assert ask() == ("", 1, "stop")
    assert ask(min_tokens=9) == (plain("hi", 9), 10, "stop")
    assert ask(min_tokens=9, stop=plain("hi", 2)) == (plain("hi", 9), 10, "stop")
    assert ask(ignore_eos=True) == ("", 40, "length")


def test_stop_token_ids_and_n_predict(server):
    whole = plain("hi")
    stops = {"stop_token_ids": models.tokenizer().encode(whole[6])}
    assert text_of(server.chat("hi", extra_body=stops)) == whole[: whole.index(whole[6])]
    assert text_of(server.chat("hi", max_tokens=None, extra_body={"n_predict": 7})) == whole[:7]


@both
@pytest.mark.parametrize(
    ("stop", "expected"),
    [("<s>", "one"), ("e<s>t", "on"), ("et", "on"), ("<s>x", "onetwo"), (">", "onetwo")],
)
def test_a_stop_text_may_be_spelled_by_a_special_token(server, script, stream, stop, expected):
    script(server, "one<s>two")
    assert text_of(server.chat("hi", stop=stop, stream=stream)) == expected
