"""The host's share of a decoding step, with a LoRA and an edit. On a GPU it can exceed the card's."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from mapdiff.models.edit import Edit
from mapdiff.models.pair import Pair
from mapdiff.plan.schema import Checkpoints, Generation
from validation.benchmarks.figures import Figure, timed
from validation.benchmarks.random_models import save_lora, save_narrow_llama

PROMPTS = [[*range(40, 50)], [*range(40, 46)]]
DRAWS = 4
TO_HOST = {"cpu", "item", "tolist", "__bool__", "__int__", "__float__", "nonzero"}


class BlockingCopies(TorchFunctionMode):
    """Counts the calls at which the host would wait for a GPU."""

    count = 0

    def __torch_function__(self, function: Any, _types: Any, given: Any = (), named: Any = None) -> Any:
        name = function.__name__
        from_host = name in ("tensor", "as_tensor") or any(isinstance(part, np.ndarray) for part in given)
        self.count += from_host or name in TO_HOST
        return function(*given, **(named or {}))


def step(blocks: int = 28, steps: int = 64) -> list[Figure]:
    """On a narrow model as deep as Qwen2.5-7B. The peer is `transformers.generate`, with peft and a hook."""
    layer = blocks * 2 // 3
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        peer = save_lora(save_narrow_llama(folder / "pre", blocks, 512), folder / "post", 0.05)
        settings = Checkpoints(pre={"model": "pre"}, post={"model": "post"}, layer=layer, device="cpu")
        model = Pair(settings, Generation(), 0, folder).checkpoints["post"]
    model.shares_while_decoding = False  # as on a GPU
    rows = np.repeat(np.arange(len(PROMPTS)), DRAWS)
    vectors = np.random.default_rng(0).normal(size=(len(rows), peer.config.hidden_size)).astype(np.float32)
    prefix = model.prefill(PROMPTS)

    def ours(tokens: int) -> list[list[int]]:
        greedy = np.zeros((len(rows), tokens))
        return model.generate(prefix, rows, greedy, 0, frozenset(), Edit(vectors, onward=True)).answers

    def add(_block: Any, _inputs: Any, output: torch.Tensor) -> None:
        output[:, -1] += torch.from_numpy(vectors)

    def theirs(tokens: int) -> list[list[int]]:
        prompts = [torch.tensor(PROMPTS[row]) for row in rows]
        ids = torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True, padding_side="left")
        options = {"max_new_tokens": tokens, "eos_token_id": None, "pad_token_id": 0}
        with torch.inference_mode(), peer.get_decoder().layers[layer].register_forward_hook(add):
            return peer.generate(input_ids=ids, attention_mask=ids > 0, **options)[:, ids.shape[1] :].tolist()

    seconds, copies = _cost_of_a_step(ours, steps)
    peer_seconds, peer_copies = _cost_of_a_step(theirs, steps)
    same = np.mean([a == b for a, b in zip(ours(steps), theirs(steps), strict=True)])
    return [
        Figure("time against the peer", seconds / peer_seconds, at_most=1),
        Figure("blocking copies", copies, at_most=2),  # for the tokens, and in transformers for the mask
        Figure("share of answers with the same tokens", float(same), at_least=0.99),
        Figure("our milliseconds", 1000 * seconds),
        Figure("the peer's milliseconds", 1000 * peer_seconds),
        Figure("the peer's blocking copies", peer_copies),
    ]


def _cost_of_a_step(generate: Callable[[int], object], steps: int) -> tuple[float, float]:
    """Its seconds and its blocking copies, less what is paid once for an answer."""

    def copies(tokens: int) -> int:
        with BlockingCopies() as counter:
            generate(tokens)
        return counter.count

    added_copies = copies(3) - copies(2)
    return (timed(lambda: generate(1 + steps))[1] - timed(lambda: generate(1))[1]) / steps, added_copies
