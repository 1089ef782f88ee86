"""The NLI model's speed-ups, against transformers' own forward pass."""

import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from tiny import tiny_tokenizer

from mapdiff.judges.nli import LABELS, Nli

PAIRS = [("Yes.", "No."), ("It is so, as you say.", "It is so."), ("Hardly ever, " * 5, "It never is.")]


@pytest.mark.parametrize(("buckets", "reach"), [(256, 512), (16, 64), (16, 12), (-1, 8)])
def test_deberta_infers_the_same_from_only_the_relative_positions_that_occur(tmp_path, buckets, reach):
    tokenizer = tiny_tokenizer()
    config = transformers.DebertaV2Config(
        vocab_size=len(tokenizer),
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=16,
        pooler_hidden_size=16,
        relative_attention=True,
        pos_att_type=["p2c", "c2p"],
        position_buckets=buckets,
        max_relative_positions=reach,
        initializer_range=0.5,
        id2label=dict(enumerate(LABELS)),
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    with torch.no_grad():
        wanted = [model(**tokenizer(*pair, return_tensors="pt")).logits.softmax(1)[0] for pair in PAIRS]
    nli = Nli(tmp_path, trust_remote_code=False, device="cpu")
    assert_allclose(nli(PAIRS), torch.stack(wanted), atol=1e-4)
    assert_allclose(nli(PAIRS[:1]), wanted[0][None], atol=1e-4)
