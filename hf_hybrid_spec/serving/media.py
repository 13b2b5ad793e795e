"""Decoding a request's images, sounds and videos. Each is measured before it is unpacked.

A few kilobytes can hold gigabytes of pixels or of silence.
"""

import io
import math
import re
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from torch.utils._pytree import tree_leaves

from hf_hybrid_spec.serving import limits

VIDEO_FRAMES = 32  # some processors would load them all
# Some of Pillow's other formats start a program.
_IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
# MP4, Matroska, RIFF, Ogg, FLAC, GIF and MPEG audio. FFmpeg also reads playlists, and would open
# the files and addresses that those name.
_CONTAINERS = re.compile(rb"(?s)....ftyp|\x1aE\xdf\xa3|RIFF|OggS|fLaC|GIF8|\xff[\xe0-\xff]")
_SAMPLES_A_SECOND = 2 * 48_000  # a sound with more channels, or a higher rate, counts as longer
_BLOCK_SAMPLES = 2**20


class MediaDecoder:
    """Decodes the media of one request, which share the limits.

    Its files last until `stack` closes.
    """

    def __init__(self, processor: Any, stack: ExitStack) -> None:
        self._processor = processor
        self._stack = stack
        self._pixels = 0
        self._seconds = 0.0

    def parts(self, kinds: list[str], contents: list[bytes]) -> list[dict[str, Any]]:
        """Each medium as a part of a message, in the form that a processor takes."""
        open_as = {"image": self._open_image, "audio": self.sound, "video": self._video_file}
        media = [open_as[kind](content) for kind, content in zip(kinds, contents, strict=True)]
        images = [medium for kind, medium in zip(kinds, media, strict=True) if kind == "image"]
        self._check_processed_size(images)
        return [
            {"type": kind, kind: _upright_rgb(medium) if kind == "image" else medium}
            for kind, medium in zip(kinds, media, strict=True)
        ]

    def sound(self, content: bytes) -> np.ndarray:
        """The samples of one channel, at the processor's rate."""
        rate = self._processor.feature_extractor.sampling_rate
        try:
            import soundfile
            import soxr

            file = soundfile.SoundFile(io.BytesIO(content))
        except (ImportError, RuntimeError) as error:
            return self._sound_by_ffmpeg(content, rate, error)
        with file:
            heard = file.frames / file.samplerate
            self._count_seconds(max(heard, file.frames * file.channels / _SAMPLES_A_SECOND))
            blocks = file.blocks(_BLOCK_SAMPLES // file.channels, dtype="float32", always_2d=True)
            samples = np.concatenate([block.mean(1) for block in blocks])
        if file.samplerate == rate:
            return samples
        # Transformers' own loader rounds the length up.
        length = math.ceil(len(samples) * rate / file.samplerate)
        resampled = soxr.resample(samples, file.samplerate, rate)[:length]
        return np.pad(resampled, (0, length - len(resampled)))

    def _sound_by_ffmpeg(self, content: bytes, rate: int, first_error: Exception) -> np.ndarray:
        content = _without_id3(content)
        decoders = _ffmpeg_decoders(content, f"{first_error}; ")
        decoder = decoders.AudioDecoder(content, sample_rate=rate, num_channels=1)
        stated = decoder.metadata.duration_seconds_from_header or 0
        self._count_seconds(stated)
        # The header may not tell the truth, so decoding ends just past the limit in any case.
        most = stated + limits.SOUND_SECONDS - self._seconds + 1
        samples = decoder.get_samples_played_in_range(0, most).data[0].numpy()
        self._count_seconds(len(samples) / rate - stated)
        return samples

    def _open_image(self, content: bytes) -> Any:
        """Open an image and count its pixels, reading only its header."""
        from PIL import Image

        Image.init()
        formats = [name for name in _IMAGE_FORMATS if name in Image.OPEN]
        try:
            image = Image.open(io.BytesIO(content), formats=formats)
        except Image.UnidentifiedImageError:
            raise ValueError(f"an image must be one of {', '.join(formats)}") from None
        self._count_pixels(*image.size)
        return image

    def _video_file(self, content: bytes) -> str:
        """Write a video to a file, since processors take an undecoded one only by its name."""
        facts = _ffmpeg_decoders(content).VideoDecoder(content, seek_mode="approximate").metadata
        self._count_pixels(facts.width, facts.height, min(facts.num_frames, VIDEO_FRAMES))
        self._count_seconds(facts.duration_seconds)
        path = Path(self._stack.enter_context(TemporaryDirectory()), "video")
        path.write_bytes(content)
        return str(path)

    def _count_pixels(self, width: int, height: int, frames: int = 1) -> None:
        self._pixels += width * height * frames
        if self._pixels > limits.PIXELS:
            raise ValueError(f"all images together may have at most {limits.PIXELS:,} pixels")
        if max(width, height) > limits.ASPECT_RATIO * min(width, height):
            raise ValueError(f"an image may be at most {limits.ASPECT_RATIO} times as long as wide")

    def _count_seconds(self, seconds: float) -> None:
        self._seconds += seconds
        if self._seconds > limits.SOUND_SECONDS:
            raise ValueError(f"all sounds together may last at most {limits.SOUND_SECONDS:,} s")

    def _check_processed_size(self, images: list[Any]) -> None:
        """Refuse images of which the processor would make too many bytes.

        Some processors cut even a tiny image into many large tiles, so each size is tried.
        """
        if len(images) < 2:
            return
        from PIL import Image

        total = 0
        for size, count in Counter(image.size for image in images).items():
            with suppress(TypeError, ValueError):  # it takes images only together with their text
                made = self._processor.image_processor(
                    [Image.new("RGB", size)], return_tensors="pt"
                )
                total += count * sum(getattr(leaf, "nbytes", 0) for leaf in tree_leaves(dict(made)))
            if total > limits.PROCESSED_BYTES:
                raise ValueError(
                    f"the model's processor would make over {limits.PROCESSED_BYTES:,} bytes of "
                    "these images; send fewer"
                )


def _upright_rgb(image: Any) -> Any:
    """What Transformers makes of an image that it loads itself."""
    from PIL import ImageOps

    return ImageOps.exif_transpose(image).convert("RGB")


def _without_id3(content: bytes) -> bytes:
    """Drop the tag that may open an MP3 file. Its size has seven bits in each of four bytes."""
    if not content.startswith(b"ID3"):
        return content
    size = sum(byte << 7 * place for place, byte in enumerate(reversed(content[6:10])))
    return content[10 + size :]


def _ffmpeg_decoders(content: bytes, earlier_error: str = "") -> Any:
    if not _CONTAINERS.match(content):
        raise ValueError(f"{earlier_error}its format is not known")
    try:
        from torchcodec import decoders
    except (ImportError, RuntimeError, OSError):
        raise ValueError(f"{earlier_error}this format needs `torchcodec` and FFmpeg") from None
    return decoders
