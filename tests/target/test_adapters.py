import copy

import peft
import pytest
import torch

from hf_hybrid_spec.target.adapters import adapted_twin
from tests import tiny


@pytest.mark.filterwarnings("ignore:.*(PiSSA|OLoRA) changes the base weights")
@pytest.mark.parametrize("start", [True, "gaussian", "olora", "pissa"])
def test_a_twin_leaves_its_model_as_it_was_and_shares_what_it_can(start, tmp_path):
    model, inputs = tiny.build(), tiny.prompts(9)
    before = copy.deepcopy(model.state_dict())
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=start)
    tuned = peft.get_peft_model(copy.deepcopy(model), config).eval()
    for name, weight in tuned.named_parameters():
        if "lora_B" in name:
            weight.data += 0.1
    tuned.save_pretrained(tmp_path)
    twin = adapted_twin(model, str(tmp_path))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close(twin(**inputs).logits, tuned(**inputs).logits)
    ours, theirs = (each.model.layers[0].self_attn for each in (twin, model))
    assert ours.q_proj.weight.data_ptr() == theirs.q_proj.weight.data_ptr()
    is_shared = ours.v_proj.weight.data_ptr() == theirs.v_proj.weight.data_ptr()
    assert is_shared == (start in (True, "gaussian"))
