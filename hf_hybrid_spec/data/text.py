"""Bytes as text."""

import codecs
import json
from collections.abc import Iterator
from itertools import chain


def decoded(chunks: Iterator[bytes]) -> Iterator[str]:
    """UTF-8, UTF-16 or UTF-32, as JSON allows them."""
    first = next(chunks, b"")
    return codecs.iterdecode(chain([first], chunks), json.detect_encoding(first))
