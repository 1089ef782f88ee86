"""Rough estimates of a run's time, memory and disk, from counts of tokens, operations and bytes."""

from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any, NamedTuple

from mapdiff.engine.preflight import Sizes
from mapdiff.engine.study import Study
from mapdiff.engine.workload import Rates, estimate, generation, hours
from mapdiff.instruments.dispatch import is_graded
from mapdiff.instruments.rubric import TEMPLATE
from mapdiff.plan.instrument import RubricSettings
from mapdiff.plan.section import Source
from mapdiff.runtime import hub
from mapdiff.runtime.hub import ADAPTER_CONFIG
from mapdiff.runtime.pretrained import load

CPU_FLOPS = 90e9  # what two cores sustain in float32
LIBRARY_BYTES = 1.5e9
# Assumed, not measured.
GPU_FLOPS = {"bfloat16": 200e12, "float32": 20e12}
BLOCK_STEP_SECONDS = 1.5e-3
BYTES = {"bfloat16": 2, "float32": 4}
CHARACTERS_A_TOKEN = 4
SUPPLIED_EXPANSION = 9  # features a dimension of a supplied SAE, which may not be downloaded yet


class Model(NamedTuple):
    config: Any
    dtype: str

    @property
    def parameters(self) -> int:
        """From the config alone, since building even an empty model takes seconds."""
        c, width = self.config, self.config.hidden_size
        inner = getattr(c, "intermediate_size", None) or getattr(c, "d_ff", None)
        mlp = 3 * width * inner if isinstance(inner, int) else 8 * width**2
        if experts := getattr(c, "num_experts", None) or getattr(c, "num_local_experts", None):
            mlp = experts * 3 * width * (getattr(c, "moe_intermediate_size", None) or inner)
        blocks = c.num_hidden_layers + getattr(c, "num_decoder_layers", 0)
        embeddings = 1 if getattr(c, "tie_word_embeddings", False) else 2
        return blocks * (2 * width * (width + self._key_width) + mlp) + embeddings * c.vocab_size * width

    @property
    def _key_width(self) -> int:
        c = self.config
        heads = getattr(c, "num_key_value_heads", None) or c.num_attention_heads
        return heads * (getattr(c, "head_dim", None) or c.hidden_size // c.num_attention_heads)

    @property
    def bytes(self) -> float:
        return self.parameters * BYTES[self.dtype]

    def cache_bytes(self, positions: float) -> float:
        return 2 * positions * self.config.num_hidden_layers * self._key_width * BYTES[self.dtype]

    @property
    def step_seconds(self) -> float:
        return self.config.num_hidden_layers * BLOCK_STEP_SECONDS

    @property
    def token_seconds(self) -> float:
        return 2 * self.parameters / GPU_FLOPS[self.dtype]


@dataclass(frozen=True)
class Costs:
    study: Study
    sizes: Sizes

    def _model(self, source: Source, dtype: str) -> Model:
        config = load("AutoConfig", hub.fetch(source, self.study.folder, weights=False), source)
        return Model(config.get_text_config(), dtype)

    @cached_property
    def _pre(self) -> Model | None:
        settings = self.study.plan.checkpoints
        return self._model(settings.pre, settings.dtype) if settings else None

    @cached_property
    def _judge(self) -> Model | None:
        settings = self.study.plan.instrument
        return self._model(settings.judge, settings.dtype) if settings and settings.kind == "rubric" else None

    @property
    def _prompt_tokens(self) -> float:
        return sum(self.sizes.prompt_tokens) / max(len(self.sizes.prompt_tokens), 1)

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

    def _traces_bytes(self) -> float:
        """A capture's states at every token: before and after the hook, in four passes of a batch."""
        plan = self.study.plan
        answers = plan.checkpoints.batch_size if plan.checkpoints else 0
        return answers * plan.generation.max_tokens * max(self.sizes.widths.values()) * 4 * 2 * 4

    def memory_bytes(self, run_bytes: float, *, on_gpu: bool) -> float:
        """The peak of main memory."""
        if on_gpu:
            models = max((model.bytes for model in (self._pre, self._judge) if model), default=0)
            models = max(models, self._traces_bytes())
        else:  # both, with a copy made while loading, and the prompts' caches with their working copies
            models = 3 * (self._pre.bytes + self._pre.cache_bytes(self._positions())) if self._pre else 0
        return LIBRARY_BYTES + 4 * run_bytes + models

    def on_cpu(self, run_bytes: float) -> list[str]:
        flops, memory = self._analysis_flops(), self.memory_bytes(run_bytes, on_gpu=False)
        if pre := self._pre:
            flops += (
                2
                * pre.parameters
                * generation(self.study, self._prompt_tokens, self.study.plan.generation.max_tokens)[1]
            )
        terms = " if every answer runs to its limit" * bool(pre)
        terms += ", without the judging" * bool(self.study.plan.instrument)
        return [f"time      about {_cpu_time(flops)}{terms}", f"memory    about {memory / 1e9:.1f} GB"]

    def gpu_weight_bytes(self) -> float:
        held, settings = self._judge.bytes if self._judge else 0, self.study.plan.checkpoints
        if settings and self._pre:
            shared = (hub.fetch(settings.post, self.study.folder, weights=False) / ADAPTER_CONFIG).is_file()
            held += self._pre.bytes * (1 if shared else 2)
        return held

    def _judged_tokens(self, how: RubricSettings, answer_tokens: float) -> tuple[float, float]:
        """Those that every prompt of the judge opens with, and the rest."""
        opening, _, closing = TEMPLATE.format(rubric=how.rubric, exchange="\0").partition("\0")
        own = len(closing) / CHARACTERS_A_TOKEN + self._prompt_tokens + answer_tokens
        return len(opening) / CHARACTERS_A_TOKEN, own

    def assumed_rates(self, answer_tokens: float) -> Rates:
        judgment, how = 0.0, self.study.plan.instrument
        if (judge := self._judge) and isinstance(how, RubricSettings):
            shared, own = self._judged_tokens(how, answer_tokens)
            steps, own = (
                (2, own + shared / how.batch_size) if is_graded(how) else (how.max_tokens, own + shared)
            )
            judgment = steps * judge.step_seconds / how.batch_size + own * judge.token_seconds
        step, token = (self._pre.step_seconds, self._pre.token_seconds) if self._pre else (0, 0)
        return Rates(self._prompt_tokens, answer_tokens, step, token, judgment)

    def on_gpu(self, run_bytes: float) -> list[str]:
        plan, weights, limit = self.study.plan, self.gpu_weight_bytes(), self.study.plan.generation.max_tokens
        batch = self._pre.cache_bytes(self._positions()) if self._pre else 0
        if (judge := self._judge) and isinstance(how := plan.instrument, RubricSettings):
            batch = max(batch, judge.cache_bytes(how.batch_size * sum(self._judged_tokens(how, limit))))
        time, rates = estimate(self.study, self.assumed_rates(limit / 2))
        longest = sum(hours(self.study, self.assumed_rates(limit)).values())
        flops = GPU_FLOPS[plan.checkpoints.dtype if plan.checkpoints else "bfloat16"]
        return [
            f"GPU       {weights / 1e9:.1f} GB of weights, and {batch / 1e9:.1f} GB of KV cache for a "
            "batch, which is halved if need be",
            f"GPU time  {time}; {longest:.1f} if every answer runs to its limit",
            f"          {rates}",
            f"          from half of that limit, {BLOCK_STEP_SECONDS * 1e3:g} ms a block and "
            f"{flops / 1e12:g} TFLOPS, which are assumed; [smoke] measures them",
            f"          and about {_cpu_time(self._analysis_flops())} of analysis, which a GPU shortens",
            f"memory    about {self.memory_bytes(run_bytes, on_gpu=True) / 1e9:.1f} GB besides the GPU's",
        ]


def _cpu_time(flops: float) -> str:
    return f"{timedelta(minutes=max(round(flops / CPU_FLOPS / 60), 1))} on 2 CPU cores"
