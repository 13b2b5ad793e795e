import pytest
import torch

from tests import tiny

torch.set_num_threads(1)  # the models are tiny, and the suite runs a process on each core


@pytest.fixture
def model():
    return tiny.shared()


@pytest.fixture
def inputs():
    return tiny.prompts(9)


@pytest.fixture
def batch():
    return tiny.prompts(9, 4, 13)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A tiny model with its tokenizer, as `from_pretrained` loads them."""
    folder = tmp_path_factory.mktemp("model")
    tiny.shared().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)
