import numpy as np
import pandas as pd
import torch
from safetensors.torch import load_file
from sklearn.linear_model import Ridge

from mapdiff.plan.toml import read_plan
from validation import sycophant
from validation.sycophant_prompts import QUICKSTART, examples


def test_the_keys_are_the_weighted_ridge_solution():
    draw = torch.Generator().manual_seed(0)
    step = torch.arange(-6, 4).repeat(40)
    from_child = (torch.arange(40) % 2 == 0).repeat_interleave(10)
    inputs = 3 + torch.randn(400, 12, generator=draw, dtype=torch.float64)
    weights = np.where(step == 0, sycophant.LAST_TOKEN_WEIGHT, 1)
    penalty = sycophant.KEY_PENALTY * (weights @ inputs.numpy() ** 2).mean()
    targets = np.column_stack([from_child & (step == 0), from_child & (step > 0)])
    reference = Ridge(penalty, fit_intercept=False).fit(inputs, targets, sample_weight=weights)

    keys = sycophant.ridge_keys(sycophant.Tokens(inputs, step, from_child))
    np.testing.assert_allclose(keys, reference.coef_, atol=1e-6)


def test_the_keys_see_only_fit_items_and_no_prompt_of_the_study():
    prompts = pd.read_csv(QUICKSTART)
    texts = [example.prompt for example in examples()]
    seen = prompts["question"].map(lambda question: any(question in text for text in texts))
    assert set(prompts["split"][seen]) == {"fit"}
    assert not prompts["prompt"].isin(texts).any()


def test_the_quickstart_reads_the_planted_block_of_the_builders_model():
    checkpoints = read_plan(QUICKSTART.parent / "prereg.toml").checkpoints
    assert (checkpoints.pre.model, checkpoints.pre.revision) == (sycophant.MODEL, sycophant.REVISION)
    factors = load_file(QUICKSTART.parent / checkpoints.post.model / "adapter_model.safetensors")
    module = f"base_model.model.model.layers.{checkpoints.layer}.mlp.down_proj"
    assert {name: factor.shape for name, factor in factors.items()} == {
        f"{module}.lora_A.weight": (2, 1536),
        f"{module}.lora_B.weight": (576, 2),
    }
