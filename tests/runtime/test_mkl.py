"""Whatever loads a model first calls each of MKL's vector functions on one element."""

import pytest
import torch
import transformers
from tiny import tiny_tokenizer
from torch.utils._python_dispatch import TorchDispatchMode

from mapdiff.judges.local import LocalJudge
from mapdiff.judges.nli import LABELS, Nli
from mapdiff.models.embedding import embed
from mapdiff.plan.instrument import RubricSettings
from mapdiff.plan.section import Source

WATCHED = {"cos", "sin", "exp", "tanh", "erf", "log", "sqrt"}


class Sizes(TorchDispatchMode):
    """Records the input size of every call, by function and dtype."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        if (name := function.overloadpacket.__name__.rstrip("_")) in WATCHED:
            self.calls.setdefault((name, args[0].dtype), []).append(args[0].numel())
        return function(*args, **kwargs or {})


@pytest.fixture(scope="module")
def uses(saved, pair_in, tmp_path_factory):
    folder, nli = saved("llama"), tmp_path_factory.mktemp("nli")
    config = transformers.AutoConfig.from_pretrained(folder / "pre", pad_token_id=0)
    config.id2label = dict(enumerate(LABELS))
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(nli)
    tiny_tokenizer().save_pretrained(nli)
    judge = RubricSettings(judge={"model": "pre"}, device="cpu")
    return {
        "checkpoints": lambda: pair_in(folder).capture(["a"], [[1, 50, 60]]),
        "embedder": lambda: embed(Source(model="pre"), folder, ["Hi"]),
        "nli": lambda: Nli(nli, trust_remote_code=False, device="cpu")([("Yes.", "No.")]),
        "judge": lambda: LocalJudge(folder / "pre", judge)._generate([[1, 50, 60]]),
    }


@pytest.mark.parametrize("use", ["checkpoints", "embedder", "nli", "judge"])
def test_the_first_call_of_each_function_is_too_small_for_threads(uses, use):
    with Sizes() as sizes:
        uses[use]()
    assert max(sizes.calls["cos", torch.float32]) > 1  # the rotary embedding
    firsts = {key: calls[0] for key, calls in sizes.calls.items()}
    assert firsts == {(name, dtype): 1 for name in WATCHED for dtype in (torch.float32, torch.float64)}
