"""The defaults on a GPU, with a card that is only described."""

import pytest
import torch
import transformers

from mapdiff.models import capacity
from mapdiff.runtime import cuda

QWEN_7B = transformers.Qwen2Config(
    vocab_size=152064,
    hidden_size=3584,
    intermediate_size=18944,
    num_hidden_layers=28,
    num_attention_heads=28,
    num_key_value_heads=4,
)


@pytest.mark.parametrize(
    ("gigabytes", "adapter", "least", "most"), [(24, True, 32, 128), (80, True, 512, 1024), (24, False, 1, 1)]
)
def test_the_batch_follows_the_room_beside_a_7b_model(
    saved, pair_in, monkeypatch, gigabytes, adapter, least, most
):
    pair = pair_in(saved("llama"), dtype="bfloat16", generation={"max_tokens": 128})
    assert capacity.filling_batch_size(pair, [range(60)]) == pair.settings.batch_size
    tiny = transformers.AutoModelForCausalLM.from_pretrained(pair.base / "pre")
    assert capacity._parameters(pair.base / "pre/model.safetensors") == tiny.num_parameters()

    monkeypatch.setattr(capacity, "choose_device", lambda _: "cuda")
    monkeypatch.setattr(capacity, "card_bytes", lambda: gigabytes * 2**30)
    monkeypatch.setattr(capacity, "_parameters", lambda _: 7_615_616_512)
    pair.prompter.config = QWEN_7B
    pair.prompter.post = pair.prompter.post._replace(adapter={"r": 8} if adapter else {})
    assert least <= capacity.filling_batch_size(pair, [range(60)]) <= most


@pytest.mark.parametrize(
    ("device", "has_products", "dtype"),
    [("cpu", True, "float32"), ("cuda", True, "bfloat16"), ("cuda", False, "float32")],
)
def test_bfloat16_is_usual_only_on_a_card_that_multiplies_it(monkeypatch, device, has_products, dtype):
    monkeypatch.setattr(cuda, "cuda_error", lambda: None)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_products)
    assert cuda.usual_dtype(device) == dtype
