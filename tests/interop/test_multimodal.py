"""Of a model that reads images and text, `convert` takes the language model."""

import pytest
import torch
import transformers
from torch.testing import assert_close

import translution
from interop.conftest import IMAGE, LLAMA

IDS = torch.tensor([[2, 3, 39, 39, 39, 39, 4, 5, 6]])
VISION = IMAGE | {"image_size": 4, "num_hidden_layers": 1}
CONFIGS = {
    "Gemma3": {"text_config": LLAMA | {"sliding_window": 5}, "vision_config": VISION, "mm_tokens_per_image": 4},
    "Llava": {"text_config": LLAMA, "vision_config": VISION, "vision_feature_layer": -1},
}


@pytest.mark.parametrize("name", CONFIGS)
def test_the_language_model_is_converted_and_saved(hosts, tmp_path, name, mixer):
    config = getattr(transformers, f"{name}Config")(**CONFIGS[name], image_token_index=39)
    model = getattr(transformers, f"{name}ForConditionalGeneration")(config).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    inputs = {"input_ids": IDS, "pixel_values": torch.randn(1, 3, 4, 4)}
    inputs |= {"token_type_ids": (IDS == 39).long()} if name == "Gemma3" else {}  # an image's tokens all see each other
    before = model(**inputs).logits
    assert_close(translution.convert(model, mixer)(**inputs).logits, before)
    assert all(key.startswith("model.language_model.") for key in hosts.added(model))
    for parameter in hosts.added(model).values():
        torch.nn.init.normal_(parameter, std=0.3)
    after = model(**inputs).logits
    assert not torch.allclose(after, before, atol=1e-3)
    cached, whole = (model.generate(**inputs, max_new_tokens=4, use_cache=use) for use in (True, False))
    assert torch.equal(cached, whole)
    model.save_pretrained(tmp_path)
    assert_close(translution.load(tmp_path)(**inputs).logits, after)
