"""Speech of any length, with timestamps. Needs SciPy.

Run: python examples/media/transcribe.py AUDIO.wav [TARGET [DRAFT_MODEL]]
"""

import sys

from scipy.io import wavfile
from scipy.signal import resample_poly
from transformers import pipeline

from hf_hybrid_spec import HybridCandidateGenerator


def main(path: str, name: str = "openai/whisper-small", draft: str = "openai/whisper-tiny") -> None:
    rate, samples = wavfile.read(path)
    mono = samples.reshape(len(samples), -1).mean(1)
    audio = resample_poly(mono - mono.mean(), 16_000, rate)
    audio /= abs(audio).max() or 1

    pipe = pipeline("automatic-speech-recognition", name, dtype="float32")
    generator = HybridCandidateGenerator(assistant_model=draft)
    options = {"num_beams": 1, "candidate_generator": generator}  # the pipeline defaults to beams
    for chunk in pipe(audio, return_timestamps=True, generate_kwargs=options)["chunks"]:
        print(chunk["timestamp"], chunk["text"])
    print(generator.last_stats)


if __name__ == "__main__":
    main(*sys.argv[1:])
