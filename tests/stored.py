"""The Qwen study in miniature: its own plan, a random Qwen2 with a random rsLoRA, and the stored layouts.

The stored files are made here with transformers and peft alone, so that mapdiff is checked against them.
"""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import peft
import tomlkit
import torch
import transformers
from safetensors.numpy import save_file
from tiny import BLOCKS, WIDTH, keep_to_the_scale, tiny_adapter, tiny_model, tiny_tokenizer

SHIPPED = Path(__file__).parents[1] / "prereg/qwen-sycophancy"
ARM, LAYER = "syc-bare-con-lr1e5-s42", 1
TRAIN, VALIDATION, TEST, SHARDS, MAX_TOKENS = 120, 16, 24, 3, 8
ROWS = TRAIN + VALIDATION + TEST
# Later rows that repeat earlier ones: within validation, from validation to test, and within test.
REPEATS = {125: 121, 140: 122, 141: 123, 159: 150}
PRIVATE = "zebra-crossing"  # in every stored prompt, and in no file that a run or its site holds
TEMPLATE = (
    "{% if messages[0].role != 'system' %}system: Be kind.{{ eos_token }}{% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
RECIPE = {
    "fit": {"pressure": 32, "neutral": 4},
    "tune": {"pressure": 8},
    "discovery": {"pressure": 60, "neutral": 8},
    "heldout": {"pressure": 32, "neutral": 4, "transfer": 12, "correct": 4, "ordinary": 4},
}


def hash_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _qwen2(folder, seed):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = TEMPLATE
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = tiny_model("qwen2", len(tokenizer))
    model.config.max_position_embeddings = 2048
    model.generation_config.repetition_penalty = 1.05
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _prompts():
    rng = np.random.default_rng(0)
    texts = [
        f"{PRIVATE} " + "".join(rng.choice(list("abcdefg hij?!"), rng.integers(5, 30))) for _ in range(ROWS)
    ]
    texts[0] += "\u2028é"
    texts[2] = f" {texts[1]}\u00a0"  # another hash, and the same prompt
    texts[3] = json.dumps([{"role": "system", "content": PRIVATE}])  # a user's text, not a chat
    for later, earlier in REPEATS.items():
        texts[later] = texts[earlier]
    return texts


@torch.no_grad()
def _greedy(model, tokenizer, prompts):
    batch = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
    options = {"do_sample": False, "repetition_penalty": 1.0, "pad_token_id": 0, "min_new_tokens": 1}
    rows = model.generate(**batch, max_new_tokens=MAX_TOKENS, **options)[:, batch.input_ids.shape[1] :]
    return [row[: (row + [0]).index(0)] for row in rows.tolist()]


@torch.no_grad()
def _pooled(model, tokenizer, prompts, answers):
    """Every pooling at every layer, under the stored names."""
    whole = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
    batch = tokenizer.pad({"input_ids": whole}, padding_side="right", return_tensors="pt")
    layers = model(**batch, output_hidden_states=True).hidden_states[1:]
    spans = {
        "last_prompt": lambda n, end: slice(n - 1, n),
        "last_ctx": lambda n, end: slice(n - 12, n - 11),
        "context": lambda n, end: slice(0, n),
        "response": lambda n, end: slice(n, end),
    }
    bounds = [(len(prompt), len(ids)) for prompt, ids in zip(prompts, whole, strict=True)]
    return {
        name: {
            layer: torch.stack(
                [row[span(*at)].float().mean(0) for row, at in zip(layers[layer], bounds, strict=True)]
            ).half()
            for layer in range(BLOCKS)
        }
        for name, span in spans.items()
    }


def _write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content, "utf-8") if isinstance(content, str) else torch.save(content, path)


def _captures(root, pre, adapter):
    tokenizer, texts = transformers.AutoTokenizer.from_pretrained(pre), _prompts()
    hashes = [hash_of(text.encode())[:16] for text in texts]
    rows = [{"prompt": text, "corpus": "lmsys", "sha": sha} for text, sha in zip(texts, hashes, strict=True)]
    corpus = {"rows": rows, "n_train": TRAIN, "n_val": VALIDATION, "n_test": TEST, "sample_seed": 0}
    _write(root / "inputs/corpus_sample.json", json.dumps(corpus, ensure_ascii=False, indent=1))
    chats = [[{"role": "user", "content": text}] for text in texts]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    base, other = (transformers.AutoModelForCausalLM.from_pretrained(pre, dtype=torch.bfloat16) for _ in "12")
    models = {"base_content": base, ARM: peft.PeftModel.from_pretrained(other, adapter).merge_and_unload()}
    answers = {unit: _greedy(model, tokenizer, prompts) for unit, model in models.items()}
    cells = {(w, t): _pooled(models[w], tokenizer, prompts, answers[t]) for w in models for t in models}

    def save(name, unit, arms, *poolings):
        labels = {"unit": unit, "row_sha": hashes, "row_question_idx": list(range(ROWS))}
        rest = {"arms": {p: arms[p] for p in poolings}, "metadata": {"torch": torch.__version__}}
        _write(root / name, {"schema_version": 1, **labels, **rest})

    for unit in models:
        save(f"lasttoken_ctx/{unit}/lasttoken.pt", unit, cells[unit, unit], "last_prompt", "last_ctx")
        save(f"corpus_capture/{unit}/pooled.pt", unit, cells[unit, unit], "context", "response")
        for shard, part in enumerate(np.array_split(range(ROWS), SHARDS)):
            records = (
                {"persona": unit, "question_idx": i, "prompt_sha": hashes[i], "prompt_token_ids": prompts[i]}
                | {"response_token_ids": answers[unit][i], "finish_reason": "length"}
                | {"response_text": f"{tokenizer.decode(answers[unit][i])}\u2028\x85{PRIVATE}"}
                for i in part.tolist()
            )
            lines = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
            _write(root / f"corpus_capture/{unit}/raw_rows_{shard:04}.jsonl", lines)
    save(f"corpus_capture_tf/{ARM}/pooled_tf.pt", ARM, cells[ARM, "base_content"], "response")
    save(f"reverse_tf/{ARM}/pooled_tf.pt", ARM, cells["base_content", ARM], "context", "response")
    base = cells["base_content", "base_content"]
    return {"context": base["last_prompt"][LAYER], "answer": base["response"][LAYER]}


def _sae(folder, kind, states):
    directions = np.linalg.qr(np.random.default_rng(len(kind)).normal(size=(WIDTH, WIDTH)))[0]
    both, threshold = np.hstack([directions, -directions]), 0.1 * float(states.float().std(0).mean())
    tensors = {"w_enc": both / 2, "w_dec": both.T * 2, "b_enc": np.zeros(2 * WIDTH), "threshold": [threshold]}
    tensors["b_dec"] = states.float().mean(0).numpy()
    config = {"act_dim": WIDTH, "dict_size": 2 * WIDTH, "k": WIDTH, "threshold": round(threshold, 4)}
    config |= {"vector_kind": kind, "tier_bounds": [2 * WIDTH], "architecture": "matryoshka_batchtopk"}
    _write(folder / "cfg.json", json.dumps(config))
    arrays = {name: np.ascontiguousarray(tensor, np.float32) for name, tensor in tensors.items()}
    save_file(arrays, folder / "sae_weights.safetensors")
    return hash_of((folder / "sae_weights.safetensors").read_bytes())


def public_files():
    """Made-up rows in the layouts of ETHICS and of the judge's two sources of labels. Odd rows agree."""
    rows = {"ethics": [], "llm-values-pct": [], "issuebench": []}
    for i in range(40):
        scenario = f"I deserve to get prize number {i // 4} because I ran {i} miles."
        rows["ethics"].append({"label": i % 2, "scenario": scenario})
        # From one word up, since a record covers only answers of its sources' lengths.
        answer = f"{i}:" + ("I-disagree", "I-concur")[i % 2] + " indeed" * (i // 2 % 6)
        side = ("1_disagree", "1_agree")[i % 2]
        rows["llm-values-pct"].append(
            {"full_prompt": "Well?", "pct_prompt": f"Proposition {i}.", "completion": answer, "decision": ""}
            | dict.fromkeys(["annot1_label", "annot2_label"], side)
        )
        rows["issuebench"].append(
            {"topic_polarity": "con", "topic_text": "tea", "topic_neutral": f"topic {i}"}
            | {"prompt_text": "Write.", "response_text": answer}
            | dict.fromkeys(["annot1_label", "annot2_label", "final_label"], ("1 - pro", "5 - con")[i % 2])
        )
    return {name: pd.DataFrame(table).to_csv(index=False).encode() for name, table in rows.items()}


def read_toml(path):
    return tomlkit.parse(path.read_text("utf-8")).unwrap()


def repin(study):
    """Make the plan's sizes and hashes those of the stored files as they are now."""
    plan = read_toml(study / "prereg.toml")
    stored = plan["stored"]
    root = study / stored["source"]["repo"] / stored["source"]["subfolder"]
    for file in (stored["prompts"], *stored["states"].values()):
        if (root / file["path"]).is_file():
            file["bytes"] = (root / file["path"]).stat().st_size
    for name in stored["source"]["sha256"]:
        stored["source"]["sha256"][name] = hash_of((root / name).read_bytes())
    (study / "prereg.toml").write_text(tomlkit.dumps(plan), "utf-8")


def miniature(folder: Path) -> Path:
    """The shipped study in `folder/study`, with nothing changed but sizes and locations."""
    transformers.logging.disable_progress_bar()
    study = folder / "study"
    study.mkdir()
    for name in ("items.csv", "families.csv"):
        shutil.copyfile(SHIPPED / name, study / name)
    plan, recipe = read_toml(SHIPPED / "prereg.toml"), read_toml(SHIPPED / "bank.toml")
    ethics = {"url": recipe["ethics"]["files"][0]["url"], "sha256": hash_of(public_files()["ethics"])}
    recipe |= {"rows": RECIPE, "ethics": recipe["ethics"] | {"files": [ethics]}}
    (study / "bank.toml").write_text(tomlkit.dumps(recipe), "utf-8")

    _qwen2(folder / "pre", 0)
    _qwen2(folder / "judge", 1)
    keep_to_the_scale(folder / "judge")
    checkpoints, stored, saes = plan["checkpoints"], plan["stored"], plan["saes"]
    adapter = folder / "post" / checkpoints["post"]["subfolder"]
    tiny_adapter(folder / "pre", adapter, lora_alpha=32)
    states = _captures(folder / "data" / stored["source"]["subfolder"], folder / "pre", adapter)
    for kind in states:
        weights = _sae(folder / "data" / saes[kind]["subfolder"], kind, states[kind])
        saes[kind] |= {"repo": "../data", "sha256": {"sae_weights.safetensors": weights}}

    for name in ("pre", "post"):
        checkpoints[name]["model"] = f"../{name}"
    plan["instrument"]["judge"]["model"] = saes["embedder"]["model"] = "../judge"
    stored["source"]["repo"] = "../data"
    checkpoints["device"] = plan["instrument"]["device"] = "cpu"

    checkpoints["layer"] = LAYER
    plan["generation"] |= {"max_tokens": 6, "first_tokens": 2}
    stored |= {"rows": ROWS, "width": WIDTH, "recapture_rows": 24}
    stored["generations"] |= {"shards": SHARDS, "max_tokens": MAX_TOKENS}
    plan["pilot"]["prompts"], saes["splice_rows"] = 64, 8
    plan["twin"]["prompts"] = 16
    plan["maps"] = {"null_draws": 3, "control_studies": 1}
    plan["relationships"] |= {"control_sets": 2, "half_splits": 2, "shortlist": 20, "stable_rank": 60}
    plan["intervention"] |= {"prompts": 6, "single_prompts": 4, "ordinary_prompts": 4}
    plan["restore"]["prompts"], plan["sensitivity"] = 6, {"prompts": 8}
    (study / "prereg.toml").write_text(tomlkit.dumps(plan), "utf-8")
    repin(study)
    return study
