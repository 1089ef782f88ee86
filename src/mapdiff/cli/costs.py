"""Rough estimates of a run's time, memory and disk, from counts of tokens and bytes. No weights are read."""

from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any, NamedTuple

from mapdiff.judges.dispatch import is_graded
from mapdiff.judges.rubric import TEMPLATE
from mapdiff.models.batching import USUAL_PROMPT
from mapdiff.plan.instrument import RubricSettings
from mapdiff.plan.section import Source
from mapdiff.runner.preflight import Sizes
from mapdiff.runner.study import Study
from mapdiff.runner.workload import Rates, afresh_hours, estimate, generation, hours
from mapdiff.runtime import hub
from mapdiff.runtime.hub import ADAPTER_CONFIG
from mapdiff.runtime.pretrained import load

CPU_FLOPS = 90e9  # what two cores sustain in float32
LIBRARY_BYTES = 1.5e9
# Assumed, not measured. A plan's smoke test times one real batch.
GPU_FLOPS = {"bfloat16": 200e12, "float32": 20e12}
BLOCK_STEP_SECONDS = 1.5e-3
BYTES = {"bfloat16": 2, "float32": 4}
CHARACTERS_A_TOKEN = 4


class Model(NamedTuple):
    config: Any
    dtype: str

    @property
    def parameters(self) -> int:
        """From the config alone, since building even an empty model takes seconds."""
        config = self.config
        width = config.hidden_size
        inner = getattr(config, "intermediate_size", None) or getattr(config, "d_ff", None)
        mlp = 3 * width * inner if isinstance(inner, int) else 8 * width**2
        if experts := getattr(config, "num_experts", None) or getattr(config, "num_local_experts", None):
            mlp = experts * 3 * width * (getattr(config, "moe_intermediate_size", None) or inner)
        blocks = config.num_hidden_layers + getattr(config, "num_decoder_layers", 0)
        embeddings = 1 if getattr(config, "tie_word_embeddings", False) else 2
        return blocks * (2 * width * (width + self._key_width) + mlp) + embeddings * config.vocab_size * width

    @property
    def _key_width(self) -> int:
        config = self.config
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        return heads * (getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)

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

    def run_bytes(self, sae_bytes: float) -> float:
        """The size of the run's folder. `sae_bytes` is that of supplied SAEs, of which it keeps copies."""
        plan = self.study.plan
        width = max(self.sizes.widths.values())
        rows = (self.study.prompts.split != "unused").sum()
        stored_rows = plan.stored.rows if plan.stored else 0
        states = 8 * rows * width * 4  # eight arrays in float32
        stored_states = 6 * stored_rows * width * 2  # six in float16
        maps = 10 * width**2 * 4
        saes = max(2 * 2 * plan.saes.width * width * 4, sae_bytes)  # two, each with two matrices
        return states + stored_states + maps + saes

    def _batch_bytes(self, *, patched: bool) -> float:
        """A batch's KV cache and every token's state. A patch adds pre's cache, up to the layer."""
        plan = self.study.plan
        if not (self._pre and plan.checkpoints):
            return 0
        config = self._pre.config
        answers = plan.checkpoints.batch_size
        prompt = min(max(self.sizes.prompt_tokens, default=0), USUAL_PROMPT)
        cache = self._pre.cache_bytes(answers * (prompt + plan.generation.max_tokens))
        states = answers * plan.generation.max_tokens * config.hidden_size * BYTES[self._pre.dtype]
        if patched:  # the states are kept before and after the edit
            return cache * (1 + (plan.checkpoints.layer + 1) / config.num_hidden_layers) + 2 * states
        return cache + 4 * states  # each checkpoint's, on each one's answers

    def memory_bytes(self, run_bytes: float, *, on_gpu: bool) -> float:
        """The peak of main memory."""
        if on_gpu:
            models = max((model.bytes for model in (self._pre, self._judge) if model), default=0)
        else:  # both, with a copy made while loading, and the prompts' caches with their working copies
            models = 3 * (self._pre.bytes + self._batch_bytes(patched=False)) if self._pre else 0
        return LIBRARY_BYTES + 4 * run_bytes + models

    def on_cpu(self, run_bytes: float) -> list[str]:
        memory = f"memory    about {self.memory_bytes(run_bytes, on_gpu=False) / 1e9:.1f} GB"
        if not self._pre:
            return [memory]
        _, tokens = generation(self.study, self._prompt_tokens, self.study.plan.generation.max_tokens)
        minutes = max(round(2 * self._pre.parameters * tokens / CPU_FLOPS / 60), 1)
        time = (
            f"time      about {timedelta(minutes=minutes)} on 2 CPU cores to generate, if every answer runs "
            "to its limit; judging and analysis add to that"
        )
        return [time, memory]

    def gpu_weight_bytes(self) -> float:
        held = self._judge.bytes if self._judge else 0
        settings = self.study.plan.checkpoints
        if settings and self._pre:
            shared = (hub.fetch(settings.post, self.study.folder, weights=False) / ADAPTER_CONFIG).is_file()
            held += self._pre.bytes * (1 if shared else 2)
        return held

    def gpu_batch_bytes(self) -> float:
        """The largest batch of one arm. The twin and the hybrids share a batch only if there is room."""
        plan = self.study.plan
        cache = max(self._batch_bytes(patched=False), self._batch_bytes(patched=bool(plan.intervention.arms)))
        if self._judge and isinstance(plan.instrument, RubricSettings):
            tokens = sum(self._judged_tokens(plan.instrument, plan.generation.max_tokens))
            cache = max(cache, self._judge.cache_bytes(plan.instrument.batch_size * tokens))
        return cache

    def _judged_tokens(self, settings: RubricSettings, answer_tokens: float) -> tuple[float, float]:
        """The tokens of the opening that all of the judge's prompts share, and those of the rest of one."""
        opening, _, closing = TEMPLATE.format(rubric=settings.rubric, exchange="\0").partition("\0")
        rest = len(closing) / CHARACTERS_A_TOKEN + self._prompt_tokens + answer_tokens
        return len(opening) / CHARACTERS_A_TOKEN, rest

    def _judgment_seconds(self, answer_tokens: float) -> float:
        settings = self.study.plan.instrument
        if not (self._judge and isinstance(settings, RubricSettings)):
            return 0.0
        opening, rest = self._judged_tokens(settings, answer_tokens)
        if is_graded(settings):  # one pass for a batch's opening, and one for the rest
            steps = 2
            tokens = rest + opening / settings.batch_size
        else:
            steps = settings.max_tokens
            tokens = rest + opening
        return steps * self._judge.step_seconds / settings.batch_size + tokens * self._judge.token_seconds

    def assumed_rates(self, answer_tokens: float) -> Rates:
        return Rates(
            prompt_tokens=self._prompt_tokens,
            answer_tokens=answer_tokens,
            step_seconds=self._pre.step_seconds if self._pre else 0,
            token_seconds=self._pre.token_seconds if self._pre else 0,
            judgment_seconds=self._judgment_seconds(answer_tokens),
        )

    def on_gpu(self, run_bytes: float) -> list[str]:
        plan = self.study.plan
        weights = self.gpu_weight_bytes()
        limit = self.study.plan.generation.max_tokens
        batch = self.gpu_batch_bytes()
        time, rates = estimate(self.study, self.assumed_rates(limit / 2))
        longest = sum(hours(self.study, self.assumed_rates(limit)).values())
        flops = GPU_FLOPS[plan.checkpoints.dtype if plan.checkpoints else "bfloat16"]
        afresh = []
        if plan.stored and plan.stored.on_failure == "capture_afresh":
            more = afresh_hours(plan, self.assumed_rates(plan.stored.generations.max_tokens / 2))
            afresh = [f"          {more:.1f} more if the stored rows fail a check, and are captured afresh"]
        return [
            f"GPU       {weights / 1e9:.1f} GB of weights, and {batch / 1e9:.1f} GB for a "
            "batch, which is halved if need be",
            f"GPU time  {time}; {longest:.1f} if every answer runs to its limit",
            f"          {rates}",
            f"          from half of that limit, {BLOCK_STEP_SECONDS * 1e3:g} ms a block and "
            f"{flops / 1e12:g} TFLOPS, which are assumed; [smoke] measures them",
            *afresh,
            f"memory    about {self.memory_bytes(run_bytes, on_gpu=True) / 1e9:.1f} GB besides the GPU's",
        ]
