"""Two questions about one image. Needs Pillow. Run: python examples/media/read_page.py [IMAGE]"""

import sys

from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from hf_hybrid_spec import HybridCandidateGenerator

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
NOTICE = "The library is closed on Monday.\nThe library is open on Tuesday\nfrom nine until six."
QUESTIONS = ["Transcribe all the text.", "When is the library open?"]


def main(path: str | None = None) -> None:
    if path is None:
        image = Image.new("RGB", (512, 512), "white")
        ImageDraw.Draw(image).text((20, 40), NOTICE, "black", font_size=30)
    else:
        image = Image.open(path).convert("RGB")
    processor = AutoProcessor.from_pretrained(NAME, do_image_splitting=path is not None)
    model = AutoModelForImageTextToText.from_pretrained(NAME, dtype="float32")

    generator = HybridCandidateGenerator()
    for question in QUESTIONS:  # the second finds the image in the prefix cache
        content = [{"type": "image"}, {"type": "text", "text": question}]
        chat = [{"role": "user", "content": content}]
        text = processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = processor(text=text, images=[image], return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=128, candidate_generator=generator)
        print(processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
        print(generator.last_stats)


if __name__ == "__main__":
    main(*sys.argv[1:])
