"""Images and speech, and the routes that come from Transformers' own server."""

import base64
import io

import openai
import pytest
import torch
import transformers
from PIL import Image

from hf_hybrid_spec.runners.model_runner import ModelRunner
from tests.serving import harness, models
from tests.serving.harness import text_of, user
from tests.test_real_media import SPEECH

PARTS = """{% for each in messages %}[{{ each.role[0] }}]{% for part in each.content %}
{{- part.text if part.type == 'text' else '<image>' }}{% endfor %}{% endfor %}[a]"""


def llava(folder):
    tokenizer = models.tokenizer(None)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image>"]})
    sizes = {"size": {"shortest_edge": 8}, "crop_size": 8}
    options = {"patch_size": 4, "num_additional_image_tokens": 1, "chat_template": PARTS}
    options["vision_feature_select_strategy"] = "default"
    images = transformers.CLIPImageProcessorPil(**sizes)
    processor = transformers.LlavaProcessor(images, tokenizer, **options)
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**vision),
        text_config=models.model().config,
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    torch.manual_seed(0)
    model = transformers.LlavaForConditionalGeneration(config).eval()
    model.lm_head.weight.data = models.model().lm_head.weight.data.clone()
    model.save_pretrained(folder), processor.save_pretrained(folder)
    return model, processor


def test_images_in_every_protocol(tmp_path):
    def plain(*parts):
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template([{"role": "user", "content": parts}], **options)
        output = model.generate(**inputs, max_new_tokens=40)
        return processor.decode(output[0, -40:], skip_special_tokens=True)

    model, processor = llava(tmp_path)
    Image.new("RGB", (9, 9), "red").save(file := io.BytesIO(), "png")
    url = "data:image/png;base64," + (data := base64.b64encode(file.getvalue()).decode())
    text = {"type": "text", "text": "what?"}
    expected = plain({"type": "image", "url": url}, text)
    with harness.in_thread(tmp_path) as server:
        image = {"type": "image_url", "image_url": {"url": url}}
        for stream in False, True:
            messages = [{"role": "user", "content": [image, text]}]
            assert text_of(server.chat(messages, stream=stream)) == expected
        assert server.worker.generator.total_stats.accepted.total() > 20
        assert text_of(server.chat("what?")) == plain(text) != expected
        asked = {"input": [{"type": "input_image", "image_url": url}, text]}
        response = server.openai.responses.create(model=server.model, max_output_tokens=40, **asked)
        assert response.output_text == expected
        source = {"type": "base64", "media_type": "image/png", "data": data}
        asked = {"messages": user([{"role": "user", "content": [{"type": "image"}, text]}])}
        asked["messages"][0]["content"][0]["source"] = source
        message = server.anthropic.messages.create(model=server.model, max_tokens=40, **asked)
        assert message.content[0].text == expected
        image["image_url"]["url"] = "data:image/png;base64,AAAA"
        with pytest.raises(openai.BadRequestError, match="media cannot be read"):
            server.chat(messages)


@pytest.mark.real
def test_transcription():
    with harness.in_thread("openai/whisper-tiny") as server:
        create = server.openai.audio.transcriptions.create
        text = create(model=server.model, file=SPEECH).text
        assert "morning" in text
        assert (
            create(model=server.model, file=SPEECH, response_format="text", language="en") == text
        )
        assert server.worker.generator.total_stats.accepted.total() > 0
        for wrong in {"file": b"noise"}, {"language": "xx"}, {"response_format": "srt"}:
            with pytest.raises(openai.BadRequestError, match=f"`{min(wrong)}`"):
                create(**{"model": server.model, "file": SPEECH} | wrong)
        assert server.raw("POST", "/v1/completions", {"prompt": "hi"})[0] == 400


def test_a_text_model_takes_no_audio(server):
    with pytest.raises(openai.BadRequestError, match="takes no audio"):
        server.openai.audio.transcriptions.create(model=server.model, file=SPEECH)


def test_load_model_and_reset(server):
    assert '"ready"' in server.raw("POST", "/load_model", {"model": server.model})[1]
    for _ in range(2):
        assert server.raw("POST", "/reset")[0] == 200
        usages = [server.chat("to be forgotten " * 4).usage for _ in range(2)]
        assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 69]


def test_reset_forgets_prefixes_without_a_history(tmp_path):
    with harness.in_thread(models.saved(tmp_path), history=False, prefix_cache=True) as server:
        for _ in range(2):
            assert server.raw("POST", "/reset")[0] == 200
            usages = [server.chat("to be forgotten " * 4).usage for _ in range(2)]
            assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 69]


def test_a_lack_of_memory_is_not_blamed_on_the_requests_settings(server, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(ModelRunner, "prefill", fail)
    body = {"prompt": "hi", "generation_config": {"top_k": 3}}
    assert server.raw("POST", "/v1/completions", body)[0] == 500
