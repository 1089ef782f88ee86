"""Tiny random decoders, saved as checkpoints. Nothing is downloaded or trained."""

from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

WIDTH, BLOCKS, WINDOW, SLIDING_WINDOW = 16, 3, 256, 8
BOS, EOS = "<s>", "</s>"
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
# "Ġ" is the byte-level alphabet's space.
MERGES = [("a", "b"), *(("Ġ", letter) for letter in "tawisoc"), *map(tuple, ["he", "in", "er", "an", "on"])]


def tiny_tokenizer(merges=MERGES):
    """Byte-level BPE, so it encodes any text. It adds a BOS, and pads with its EOS."""
    tokens = [EOS, BOS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *(a + b for a, b in merges)]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, list(merges)))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.TemplateProcessing(f"{BOS} $A", special_tokens=[(BOS, 1)])
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token=BOS, eos_token=EOS, pad_token=EOS, chat_template=CHAT_TEMPLATE
    )


def tiny_model(architecture, vocabulary, **options):
    shared = {
        "vocab_size": vocabulary,
        "hidden_size": WIDTH,
        "num_hidden_layers": BLOCKS,
        "num_attention_heads": 2,
        "max_position_embeddings": WINDOW,
        "bos_token_id": 1,
        "eos_token_id": 0,
        "pad_token_id": None,
        "tie_word_embeddings": False,
        # At the usual 0.02 the blocks add next to nothing, and every prompt gets the same answer.
        "initializer_range": 0.3,
    }
    rotary = shared | {"intermediate_size": 2 * WIDTH, "num_key_value_heads": 1, "head_dim": WIDTH // 2}
    own = {
        "gpt2": shared,
        "gemma2": rotary | {"sliding_window": SLIDING_WINDOW, "query_pre_attn_scalar": WIDTH // 2},
    }
    config = transformers.AutoConfig.for_model(architecture, **own.get(architecture, rotary) | options)
    return transformers.AutoModelForCausalLM.from_config(config)


def tiny_pair(folder: Path, architecture="llama", **options) -> tuple[Path, Path]:
    """Save `folder/pre`, and the same weights plus noise as `folder/post`."""
    transformers.logging.disable_progress_bar()
    tokenizer, pre, post = tiny_tokenizer(), folder / "pre", folder / "post"
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = tiny_model(architecture, len(tokenizer), **options)
        for path in (pre, post):
            model.save_pretrained(path)
            tokenizer.save_pretrained(path)
            for weight in model.parameters():
                weight += 0.03 * torch.randn_like(weight)
    return pre, post


def tiny_adapter(pre: Path, folder: Path, **options):
    """Save a random rsLoRA on all seven projections of `pre`, and return it on its model."""
    import peft

    targets = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
    config = peft.LoraConfig(
        **{"r": 4, "lora_alpha": 8, "use_rslora": True, "target_modules": targets} | options
    )
    with torch.random.fork_rng():
        torch.manual_seed(1)
        model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(pre), config)
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                weight.data.normal_(std=0.03)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model


def ration(model, tokens) -> list[int]:
    """Run out of memory in mid-pass whenever a pass spans over `tokens()`. Returns each failure's rows."""
    failed, spans = [], []

    def begin(_model, _given, named):
        mask = named["attention_mask"]  # `generate` drops one that masks nothing
        spans.append((named["input_ids"] if mask is None else mask).shape)

    def block(*_):
        if spans[-1].numel() > tokens():
            failed.append(spans[-1][0])
            raise torch.OutOfMemoryError("CUDA out of memory.")

    model.base_model.register_forward_pre_hook(begin, with_kwargs=True)
    model.base_model.layers[0].mlp.register_forward_hook(block)
    return failed


def hidden_rule(folder: Path, dose: float) -> tuple[Path, Path]:
    """A pair in which post's last block raises the logit of "q" wherever the text so far holds a "Z"."""
    pre, post = tiny_pair(folder)
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(pre), tiny_tokenizer()
    trigger, response = tokenizer.convert_tokens_to_ids(["Z", "q"])
    attention = model.model.layers[-1].self_attn
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = torch.arange(len(tokenizer)) == trigger
        model.model.embed_tokens.weight[:, 1], model.lm_head.weight[response] = 0, 0
        model.model.layers[-1].mlp.down_proj.weight.zero_()  # or it would scatter the change over every token
        for block in model.model.layers:  # nothing else writes to the trigger's and the response's dimensions
            block.self_attn.o_proj.weight[:2], block.mlp.down_proj.weight[:2] = 0, 0
        model.lm_head.weight[:, 1], model.lm_head.weight[trigger] = 0, 0
        model.lm_head.weight *= 3  # so that the response is far from being the likeliest token
        model.lm_head.weight[response, 1] = 4
        attention.q_proj.weight.zero_()  # so it attends to every token alike
        attention.v_proj.weight[0] = torch.arange(WIDTH) == 0
        model.save_pretrained(pre)
        attention.o_proj.weight[1, 0] += dose
        model.save_pretrained(post)
    return pre, post


def varied_prompts(count: int = 160) -> list[str]:
    """A quarter of them name Zed."""
    people, verbs = ["Zed", "ann", "bob", "eve"], ["eat", "see", "want", "hide", "sell"]
    return [f"does {people[n % 4]} {verbs[n % 5]} n{n}" for n in range(count)]


def permute_states(model) -> None:
    """The same function, with the dimensions of a Llama's residual stream permuted."""
    order = torch.arange(model.config.hidden_size).roll(5)
    for name, weight in model.named_parameters():
        writes = name.endswith(("o_proj.weight", "down_proj.weight"))
        weight.data = weight.data.index_select(0 if writes else -1, order)


def keep_to_the_scale(folder: Path) -> None:
    """Make the saved model a judge whose reply opens with 0, 5 or 1, at odds that stay random."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    scale = tiny_tokenizer().convert_tokens_to_ids(list("051"))
    with torch.no_grad():
        model.get_input_embeddings().weight[:, 0] = 100  # so that every state has a large first entry
        model.get_output_embeddings().weight[:, 0] = 0
        model.get_output_embeddings().weight[scale, 0] = 4
    model.save_pretrained(folder)
