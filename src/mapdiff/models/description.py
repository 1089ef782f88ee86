"""A checkpoint's config and tokenizer, read without its weights, and whether two checkpoints make a pair."""

from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from mapdiff.errors import Refusal
from mapdiff.files import read_json_object
from mapdiff.plan.formats import CHATS
from mapdiff.plan.section import Source
from mapdiff.runtime import hub
from mapdiff.runtime.hub import ADAPTER_CONFIG
from mapdiff.runtime.pretrained import load

CACHED_BY_TOKEN = {"full_attention", "sliding_attention", "chunked_attention"}
TOKENIZER_FILES = ("tokenizer.json", "*.model", "*.tiktoken", "vocab.json", "vocab.txt", "tekken.json")
MLX_KEYS = {"lora_parameters", "fine_tune_type", "lora_layers"}


class Description(NamedTuple):
    name: str
    config: Any
    tokenizer: Any
    end_tokens: frozenset[int]
    adapter: dict[str, Any]  # an adapter's own config; empty for full weights
    template: str  # its own chat template, or ""


def describe(source: Source, base: Path, pre: Description | None = None) -> Description:
    """Post takes pre's tokenizer if it has none, as a trainer's checkpoints often do not."""
    folder = hub.fetch(source, base, weights=False)
    if not (folder / ADAPTER_CONFIG).is_file():
        adapter = {}
        config = load("AutoConfig", folder, source).get_text_config()
    elif pre:
        adapter = _adapter_config(folder, source)
        config = pre.config
    else:
        raise Refusal(f"{source.model} is an adapter. Give its base model as pre, and it as post.")
    if pre and not any(any(folder.glob(pattern)) for pattern in TOKENIZER_FILES):
        tokenizer = pre.tokenizer
        template = _saved_template(folder)
    else:
        tokenizer = load("AutoTokenizer", folder, source)
        template = tokenizer.get_chat_template() if tokenizer.chat_template else ""
    ends = [tokenizer.eos_token_id, getattr(config, "eos_token_id", None)]
    if (folder / "generation_config.json").is_file():
        ends.append(load("GenerationConfig", folder, source).eos_token_id)
    flat = (token for end in ends for token in (end if isinstance(end, list) else [end]))
    return Description(
        source.model,
        config,
        tokenizer,
        frozenset(token for token in flat if token is not None),
        adapter,
        template,
    )


def _adapter_config(folder: Path, source: Source) -> dict[str, Any]:
    config = read_json_object(folder / ADAPTER_CONFIG)
    if "peft_type" in config:
        return config
    if MLX_KEYS & config.keys():
        raise Refusal(
            f"{source.model} is an MLX adapter, and mapdiff reads peft's. Merge it into its base with "
            "mlx_lm.fuse, unquantized, and give the merged model as post."
        )
    raise Refusal(
        f"{source.model} is no peft adapter: its {ADAPTER_CONFIG} has no peft_type. Save it with peft's "
        "save_pretrained, or merge it into its base and give the merged model as post."
    )


def _saved_template(folder: Path) -> str:
    """The chat template of a folder that has no vocabulary to load a tokenizer from."""
    if (path := folder / "chat_template.jinja").is_file():
        return path.read_text(encoding="utf-8-sig")
    path = folder / "tokenizer_config.json"
    saved = read_json_object(path).get("chat_template") if path.is_file() else None
    if isinstance(saved, list):
        return next((named["template"] for named in saved if named["name"] == "default"), "")
    return saved or ""


def check_pair(pre: Description, post: Description) -> None:
    names = f"{pre.name} and {post.name}"
    for key in ("hidden_size", "num_hidden_layers"):
        if (before := getattr(pre.config, key)) != (after := getattr(post.config, key)):
            raise Refusal(f"{names} differ in {key}: {before} and {after}. Post must be a finetune of pre.")
    added = {*pre.tokenizer.get_added_vocab().items(), *post.tokenizer.get_added_vocab().items()}
    if differing := sorted(token for token, _ in _differing(pre, post) - added):
        raise Refusal(
            f"The tokenizers of {names} differ on {len(differing)} tokens, such as {differing[0]!r}, so "
            "the same ids would mean different text. Choose checkpoints that share a tokenizer."
        )


def _differing(pre: Description, post: Description) -> set[tuple[str, int]]:
    return pre.tokenizer.get_vocab().items() ^ post.tokenizer.get_vocab().items()


def notes(pre: Description, post: Description, template: str) -> Iterator[str]:
    """Differences that a run allows, and that its reader should know of."""
    pre_name = _portable(pre.name)
    post_name = _portable(post.name)
    if template in CHATS and post.template not in ("", pre.template):
        difference = f"{post_name} has another chat template than {pre_name}"
        if not pre.template:
            difference = f"{pre_name} has no chat template"
        yield (
            f"Note: {difference}. Both get {'post' if template == 'chat' else 'pre'}'s, so that they read "
            "the same ids. The other may answer poorly under it."
        )
    if differing := sorted(token for token, _ in _differing(pre, post)):
        yield (
            f"Note: the tokenizers differ in {len(differing)} added tokens, such as {differing[0]!r}. Where "
            "the format or an answer has one, the other checkpoint reads a token that it was not trained on."
        )
    stated = post.adapter.get("base_model_name_or_path")
    if isinstance(stated, str) and stated and not _mentions(stated, pre.name):
        yield (
            f"Note: the adapter {post_name} says that it was trained on {_portable(stated)}, and pre is "
            f"{pre_name}. Unless those are the same weights, post is not the finetune that was trained."
        )


def _mentions(path: str, model: str) -> bool:
    """Whether a part of `path` is the model's short name. The hub's cache writes `owner--name`."""
    return PurePath(model).name.casefold() in path.casefold().replace("--", "/").split("/")


def _portable(name: str) -> str:
    """Notes are stored and published, so an absolute path is cut to its last part."""
    return PurePath(name).name if PurePath(name).is_absolute() else name


def unbatchable(pre: Description, post: Description) -> str | None:
    """Why the pair must answer one prompt at a time, if it must."""
    if others := sorted(set(getattr(pre.config, "layer_types", None) or ()) - CACHED_BY_TOKEN):
        return f"the models have {others[0]} blocks"
    return "post is an activated LoRA" if post.adapter.get("alora_invocation_tokens") else None


def rescaled_above(config: Any) -> int | None:
    """The length of text above which LongRoPE changes every token's position embedding."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None
