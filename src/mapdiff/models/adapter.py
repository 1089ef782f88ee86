"""Loading a peft adapter, and checking that it is applied as its files specify."""

import math
import pickle
import re
import shutil
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from mapdiff.errors import Refusal, SettingRefusal
from mapdiff.files import read_json_object
from mapdiff.progress import console
from mapdiff.runtime.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS

PROBE_TOKENS = 8
SECOND_COPY = re.compile(r"\.(modules_to_save|original_module)\.(weight|bias)$")
PREFIX = "base_model.model."
# What peft (once or more), DDP, torch.compile and FSDP add to a key, and the name that peft should drop.
WRAPPING = re.compile(
    r"^(?:base_model\.model\.|module\.|_orig_mod\.)+|_orig_mod\.|_(?:fsdp|checkpoint)_wrapped_module\."
    r"|(?<=lora_[AB])\.default"
)
TOLERANCE = 0.02  # bfloat16 rounds a layer's output by up to 0.4%


def adapt(model: Any, folder: Path, name: str) -> Any:
    """Wrap `model`, in place, with the adapter in `folder`. Refuses one that does not fit or is all zeros."""
    from peft import PeftModel, get_peft_model_state_dict

    saved = _saved_weights(folder, name)
    _make_room(model, saved)
    misfit = f"The adapter {name} does not fit pre:"
    remedy = "Give the model that it was trained on as pre."
    try:
        with (
            _with_pefts_keys(folder, saved) as readable,
            warnings.catch_warnings(record=True, action="always") as warned,
        ):
            adapted = PeftModel.from_pretrained(model, str(readable), torch_device="cpu")
    except (ValueError, RuntimeError, KeyError, TypeError) as error:
        raise Refusal(f"{misfit} {str(error)[:400]} {remedy}") from error
    # peft only warns of these. It also saves second copies of resized embeddings, which it never loads.
    listed = "".join(str(warning.message) for warning in warned if "adapter keys" in str(warning.message))
    if unmatched := [key for key in re.findall(r"'([\w.]+)'", listed) if not SECOND_COPY.search(key)]:
        raise Refusal(
            f"{misfit} {len(unmatched)} weights have no counterpart, such as {unmatched[0]}. {remedy}"
        )
    config = adapted.active_peft_config
    if config.is_prompt_learning or config.is_adaption_prompt or config.peft_type == "XLORA":
        raise Refusal(
            f"{name} is a {config.peft_type.value} adapter, which adds tokens or passes to the model, so the "
            "checkpoints would not read the same ids. Give post as an adapter of weights, or as full weights."
        )
    loaded = get_peft_model_state_dict(adapted, save_embedding_layers=False)
    if not any(_changes_something(key, loaded) for key in loaded):
        raise Refusal(f"The adapter {name} is all zeros, so the checkpoints are identical.")
    if invocation := getattr(config, "alora_invocation_tokens", None):
        _activate_from(list(invocation), adapted.get_base_model())
    return adapted


def _saved_weights(folder: Path, name: str) -> dict[str, torch.Tensor]:
    from peft import load_peft_weights

    # peft would take a folder without them for a hub name.
    if not any((folder / file).is_file() for file in ADAPTER_WEIGHTS):
        raise Refusal(f"{name} has no {' or '.join(ADAPTER_WEIGHTS)}. Save the adapter again.")
    try:
        saved = dict(load_peft_weights(str(folder), device="cpu"))  # it opens a pickle with weights_only
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, OSError, TypeError) as error:
        raise Refusal(
            f"The weights in {folder} cannot be read ({type(error).__name__}). If they were cut short, copy "
            "them again. A pickle of more than tensors is never opened: save the adapter as safetensors."
        ) from error
    # A shard is saved as a flat tensor with nothing in it. A module of rank 0 keeps its two axes.
    empty = [key for key, weight in saved.items() if weight.shape == (0,)]
    if empty or not saved:
        cause = f"{len(empty)} of its {len(saved)} tensors have size 0" if saved else "it holds no tensors"
        raise Refusal(
            f"The adapter {name} was saved empty: {cause}. Sharded training (ZeRO-3, FSDP) does that unless "
            "the weights are gathered first. Save it again from the trainer's checkpoint."
        )
    return saved


@contextmanager
def _with_pefts_keys(folder: Path, saved: dict[str, torch.Tensor]) -> Iterator[Path]:
    """The folder, or a copy if a LoRA's keys still show how the model was wrapped in training."""
    renamed = {PREFIX + WRAPPING.sub("", key): weight for key, weight in saved.items()}
    is_lora = any(".lora_" in key for key in saved)
    if not is_lora or renamed.keys() == saved.keys() or len(renamed) < len(saved):
        yield folder
        return
    console.print(f"  Note: peft would load nothing from keys such as {min(saved)}, so they were renamed.")
    with TemporaryDirectory() as copy:
        shutil.copy(folder / ADAPTER_CONFIG, copy)
        save_file({key: weight.clone() for key, weight in renamed.items()}, Path(copy, ADAPTER_WEIGHTS[0]))
        yield Path(copy)


def _make_room(model: Any, saved: dict[str, torch.Tensor]) -> None:
    """Resize the embeddings to those that the adapter was saved with, as its training script did."""
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    names = "|".join(name.rpartition(".")[2] for name, module in model.named_modules() if module in tables)
    rows = {len(saved[key]) for key in saved if re.search(rf"\.({names})(\.[\w.]*base_layer)?\.weight$", key)}
    if rows and max(rows) != tables[0].num_embeddings:
        before = tables[0].num_embeddings
        model.resize_token_embeddings(max(rows), mean_resizing=False)
        with torch.no_grad():  # new rows that the adapter does not fill must not be random
            for table in (model.get_input_embeddings(), model.get_output_embeddings()):
                table.weight[before:] = table.weight[:before].mean(0)


def _changes_something(key: str, weights: dict[str, torch.Tensor]) -> bool:
    """Whether this weight's update B A can be nonzero. An untrained LoRA has one factor at zero."""
    factors = (re.sub(r"(lora_(?:embedding_)?)[AB]", rf"\g<1>{factor}", key) for factor in "AB")
    return all(weights[factor].any() for factor in factors if factor in weights)


def _activate_from(invocation: list[int], model: Any) -> None:
    """Apply an activated LoRA from the prompt's last `invocation` onward, as peft's wrapper does.

    The model must then be given one sequence at a time, with its whole prompt in the first pass.
    """
    reach: list[int | None] = [None]  # how many of the last tokens are adapted

    def locate(_embeddings: Any, given: tuple[torch.Tensor, ...]) -> None:
        if len(ids := given[0][0].tolist()) > 1:
            starts = (at for at in reversed(range(len(ids))) if ids[at : at + len(invocation)] == invocation)
            reach[0] = next((len(ids) - at for at in starts), None)

    def tell(_layer: Any, given: Any, named: dict[str, Any]) -> Any:
        return given, named | {"alora_offsets": [*reach]}

    model.get_input_embeddings().register_forward_pre_hook(locate)
    for layer in model.modules():
        if getattr(layer, "lora_variant", None):
            layer.register_forward_pre_hook(tell, with_kwargs=True)


def is_plain_lora(layer: Any) -> bool:
    """Whether a peft layer adds scale × B A x to its base layer's output, and reads none of its weights."""
    from peft.tuners.lora import Linear

    return type(layer) is Linear and not layer.lora_variant


@torch.no_grad()
def prove(adapted: Any, folder: Path, name: str) -> str:
    """Check on a probe that the logits change and each layer adds `scale · B A x`. Returns a summary."""
    config = read_json_object(folder / ADAPTER_CONFIG)
    model = adapted.get_base_model()
    inputs = {}
    ids = torch.tensor(
        [[*(config.get("alora_invocation_tokens") or ()), *range(PROBE_TOKENS)]], device=model.device
    )
    with ExitStack() as hooks:
        for key, layer in adapted.named_modules():
            if is_plain_lora(layer):
                note = lambda layer, given, key=key: inputs.update({key: (layer, given[0])})  # noqa: E731
                hooks.enter_context(layer.register_forward_pre_hook(note))
        post = model(input_ids=ids, use_cache=False).logits.float()
    with adapted.disable_adapter():
        pre = model(input_ids=ids, use_cache=False).logits.float()
    if torch.equal(pre, post):
        raise SettingRefusal(
            f"The adapter {name} does not change the model's output, so the checkpoints are identical. "
            "If its update is too small for bfloat16,",
            'set dtype = "float32".',
            "give --dtype float32.",
        )
    for key, (layer, x) in inputs.items():
        a = layer.lora_A["default"]
        b = layer.lora_B["default"]
        wanted = _scale(config, key, a.out_features) * b(a(x.to(a.weight.dtype))).float()
        # Zero the base layer's output, so that its rounding error cannot hide a small update.
        with layer.base_layer.register_forward_hook(lambda _layer, _given, output: torch.zeros_like(output)):
            added = layer(x).float()
        if (added - wanted).norm() > TOLERANCE * wanted.norm():
            raise Refusal(
                f"The adapter {name} is not applied as its files say: {key} adds an update of length "
                f"{added.norm():.3g}, and scale × B A x has {wanted.norm():.3g}. Install the peft of "
                "requirements.txt, or merge the adapter and give post as full weights."
            )
    adds = f" adds scale × B A x in {len(inputs)} layers, and" if inputs else ""
    return f"the adapter{adds} moves a probe's logits by {(post - pre).norm() / pre.norm():.2%}"


def _scale(config: dict[str, Any], key: str, rank: int) -> float:
    patterns = config.get("alpha_pattern") or {}
    module = key.removeprefix("base_model.model.")
    alphas = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
    return next(alphas, config.get("lora_alpha", 8)) / (math.sqrt(rank) if config.get("use_rslora") else rank)
