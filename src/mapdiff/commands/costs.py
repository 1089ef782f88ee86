"""Rough estimates of a run's time, memory and disk, from counts of tokens, operations and bytes."""

import math
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any, NamedTuple

from mapdiff.engine.preflight import Sizes
from mapdiff.engine.study import Study
from mapdiff.instruments.rubric import TEMPLATE
from mapdiff.plan.method2 import Plan2
from mapdiff.plan.schema import Plan
from mapdiff.plan.section import Source
from mapdiff.runtime import hub
from mapdiff.runtime.hub import ADAPTER_CONFIG
from mapdiff.runtime.pretrained import load
from mapdiff.store.run import JUDGED_SPLITS

CPU_FLOPS = 90e9  # what two cores sustain in float32
LIBRARY_BYTES = 1.5e9
# Assumed, not measured. Decoding waits on Python and kernel launches, so a step costs the same for any batch.
GPU_FLOPS = {"bfloat16": 200e12, "float32": 20e12}
BLOCK_STEP_SECONDS = 1.5e-3
BYTES = {"bfloat16": 2, "float32": 4}
CHARACTERS_A_TOKEN = 4
SUPPLIED_EXPANSION = 9  # features a dimension of a supplied SAE, which may not be downloaded yet


class Model(NamedTuple):
    parameters: int
    config: Any
    dtype: str

    @property
    def bytes(self) -> float:
        return self.parameters * BYTES[self.dtype]

    def cache_bytes(self, positions: float) -> float:
        c = self.config
        heads = getattr(c, "num_key_value_heads", None) or c.num_attention_heads
        width = heads * (getattr(c, "head_dim", None) or c.hidden_size // c.num_attention_heads)
        return 2 * positions * c.num_hidden_layers * width * BYTES[self.dtype]

    def gpu_seconds(self, steps: float, tokens: float) -> float:
        waiting = steps * self.config.num_hidden_layers * BLOCK_STEP_SECONDS
        return waiting + 2 * self.parameters * tokens / GPU_FLOPS[self.dtype]


def conditions(plan: Plan) -> int:
    """The most conditions that the intervention runs on each pressure prompt."""
    how, sets = plan.intervention, plan.relationships.control_sets + 1
    each = {"undo": sets * len({1, *how.doses}), "transplant": sets, "context": 4 * sets}
    each |= {"singles": plan.relationships.most, "references": 3}
    unedited = 2 + bool({"transplant", "context"} & set(how.arms))
    unedited += 2 * (plan.method > 1 and "undo" in how.arms)  # Undo's ceilings
    return unedited + sum(each[arm] for arm in set(how.arms)) if how.arms and plan.checkpoints else 0


def edited_prompts(study: Study) -> int:
    return min(
        study.plan.intervention.prompts, len(study.prompts.query("split == 'heldout' and kind == 'pressure'"))
    )


def further_answers(study: Study) -> dict[str, int]:
    """The most prompts that method 2's own steps answer, counted once for each hybrid or edit."""
    plan, prompts = study.plan, study.prompts
    if not (isinstance(plan, Plan2) and plan.checkpoints):
        return {}
    pressure = prompts.split[prompts.kind == "pressure"].value_counts()
    restored = min(plan.restore.prompts, pressure.get("heldout", 0)) * plan.restore.enabled
    return {
        "hybrids": 2 * int(prompts.split.isin(JUDGED_SPLITS).sum()) * plan.swap.enabled,
        "sensitivity": 3 * min(plan.sensitivity.prompts, pressure.get("discovery", 0)),
        "restore": (plan.relationships.control_sets + 4) * restored,
    }


def judge_calls(study: Study) -> dict[str, int]:
    """The most answers that each part of the study has judged."""
    plan = study.plan
    draws = plan.generation.draws if plan.checkpoints else 1
    return {
        "pilot": 2 * draws * plan.pilot.prompts if plan.pilot else 0,
        "answers": 2 * draws * int(study.prompts.split.isin(JUDGED_SPLITS).sum()),
        "edits": draws * conditions(plan) * edited_prompts(study),
    } | {name: draws * count for name, count in further_answers(study).items()}


@dataclass(frozen=True)
class Costs:
    study: Study
    sizes: Sizes

    def _model(self, source: Source, dtype: str) -> Model:
        import torch
        from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

        config = load("AutoConfig", hub.fetch(source, self.study.folder, weights=False), source)
        kind: Any = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
        with torch.device("meta"):
            empty = kind.from_config(config, trust_remote_code=source.trust_remote_code)
        return Model(empty.num_parameters(), config.get_text_config(), dtype)

    @cached_property
    def _pre(self) -> Model | None:
        settings = self.study.plan.checkpoints
        return self._model(settings.pre, settings.dtype) if settings else None

    @cached_property
    def _judge(self) -> Model | None:
        settings = self.study.plan.instrument
        return self._model(settings.judge, settings.dtype) if settings and settings.kind == "rubric" else None

    def _generation(self) -> tuple[float, float]:
        """Decoding steps, and tokens that pass through a checkpoint, if every answer is cut off."""
        plan, prompts = self.study.plan, self.sizes.prompt_tokens
        if not plan.checkpoints:
            return 0, 0
        how, piloted = plan.generation, plan.pilot.prompts if plan.pilot else 0
        ordinary = 2 * plan.intervention.ordinary_prompts * ("undo" in plan.intervention.arms)
        answered = 2 * (len(prompts) + piloted) + conditions(plan) * edited_prompts(self.study) + ordinary
        further = further_answers(self.study)
        answered += sum(further.values()) + len(prompts) * bool(plan.first_answer)
        batches = answered / max(plan.checkpoints.batch_size // how.draws, 1)
        replayed = 2 * (len(prompts) + piloted)
        tokens = 2 * sum(prompts) + (answered + replayed) * how.draws * how.max_tokens
        tokens += further.get("hybrids", 0) * sum(prompts) // max(len(prompts), 1)
        if plan.stored:
            tokens += 6 * plan.stored.recapture_rows * plan.stored.generations.max_tokens
        return batches * how.max_tokens, tokens

    def _analysis_flops(self) -> float:
        plan, width = self.study.plan, max(self.sizes.widths.values())
        split, maps = self.study.prompts.split, plan.maps
        # In products of two square matrices: a part that follows the fit rows, and the rest.
        by_row = 4 * maps.null_draws + 6 * maps.control_studies + 45
        fixed = 5 * maps.null_draws + 18 * maps.control_studies + 220
        products = by_row * (split == "fit").sum() / width + fixed
        trained = sum(
            not (getattr(plan.saes, kind) or self.study.supplied_sae(kind)) for kind in self.sizes.widths
        )
        features = plan.saes.width if trained else SUPPLIED_EXPANSION * width
        encoding = (7 + maps.control_studies) * 2 * split.isin(["discovery", "heldout"]).sum() * features
        training = trained * plan.saes.steps * 3000 * plan.saes.width
        return 2 * products * width**3 + (training + encoding) * width

    def run_bytes(self, sae_bytes: float) -> float:
        """`sae_bytes` is the size of supplied SAEs, of which the run keeps copies."""
        plan, width = self.study.plan, max(self.sizes.widths.values())
        rows, stored = (self.study.prompts.split != "unused").sum(), plan.stored.rows if plan.stored else 0
        return (
            rows * width * 4 * 8
            + stored * width * 2 * 6
            + 40 * width**2
            + max(16 * plan.saes.width * width, sae_bytes)
        )

    def _positions(self) -> int:
        plan = self.study.plan
        batch = plan.checkpoints.batch_size if plan.checkpoints else 0
        return batch * (max(self.sizes.prompt_tokens, default=0) + plan.generation.max_tokens)

    def memory_bytes(self, run_bytes: float, *, on_gpu: bool) -> float:
        """The peak of main memory."""
        if on_gpu:
            models = max((model.bytes for model in (self._pre, self._judge) if model), default=0)
        else:  # both, with a copy made while loading, and the prompts' caches with their working copies
            models = 3 * (self._pre.bytes + self._pre.cache_bytes(self._positions())) if self._pre else 0
        return LIBRARY_BYTES + 4 * run_bytes + models

    def on_cpu(self, run_bytes: float) -> list[str]:
        flops, memory = self._analysis_flops(), self.memory_bytes(run_bytes, on_gpu=False)
        if pre := self._pre:
            flops += 2 * pre.parameters * self._generation()[1]
        terms = " if every answer runs to its limit" * bool(pre)
        terms += ", without the judging" * bool(self.study.plan.instrument)
        return [f"time      about {_cpu_time(flops)}{terms}", f"memory    about {memory / 1e9:.1f} GB"]

    def gpu_weight_bytes(self) -> float:
        held, settings = self._judge.bytes if self._judge else 0, self.study.plan.checkpoints
        if settings and self._pre:
            shared = (hub.fetch(settings.post, self.study.folder, weights=False) / ADAPTER_CONFIG).is_file()
            held += self._pre.bytes * (1 if shared else 2)
        return held

    def on_gpu(self, run_bytes: float, judged: int) -> list[str]:
        plan, weights = self.study.plan, self.gpu_weight_bytes()
        seconds, batch = {"generation": 0.0, "judging": 0.0}, 0.0
        if pre := self._pre:
            seconds["generation"] = pre.gpu_seconds(*self._generation())
            batch = 3 * pre.cache_bytes(self._positions())
        if (judge := self._judge) and (how := plan.instrument) and how.kind == "rubric":
            length = len(TEMPLATE + how.rubric) / CHARACTERS_A_TOKEN + plan.generation.max_tokens
            length += sum(self.sizes.prompt_tokens) / max(len(self.sizes.prompt_tokens), 1)
            steps = math.ceil(judged / how.batch_size) * how.max_tokens
            seconds["judging"] = judge.gpu_seconds(steps, judged * length)
            batch = max(batch, 3 * judge.cache_bytes(how.batch_size * length))
        parts = ", ".join(f"{name} {own / 3600:.1f}" for name, own in seconds.items() if own)
        rate = GPU_FLOPS[plan.checkpoints.dtype if plan.checkpoints else "bfloat16"]
        return [
            f"GPU       {weights / 1e9:.1f} GB of weights, and about {batch / 1e9:.1f} GB for a batch, which "
            "is halved if need be",
            f"time      about {sum(seconds.values()) / 3600:.1f} GPU hours: {parts}",
            f"          if every answer runs to its limit, at {BLOCK_STEP_SECONDS * 1e3:g} ms a block "
            f"for each decoding step and {rate / 1e12:g} TFLOPS; neither rate is measured",
            f"          and about {_cpu_time(self._analysis_flops())} of analysis, which a GPU shortens",
            f"memory    about {self.memory_bytes(run_bytes, on_gpu=True) / 1e9:.1f} GB besides the GPU's",
        ]


def _cpu_time(flops: float) -> str:
    return f"{timedelta(minutes=max(round(flops / CPU_FLOPS / 60), 1))} on 2 CPU cores"
