"""The Qwen study's power and costs: `python -m validation.qwen.sizes`. docs/qwen-study.md quotes them.

Nothing has been measured on its bank. Behavior and relationships are taken to vary as in the published record
`smollm2-swap`, and Undo is simulated at the finetune's known effect.
"""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import transformers

from mapdiff.cli.costs import Costs
from mapdiff.data.prompts import read_prompts
from mapdiff.method.behavior import mean_change, scores
from mapdiff.method.patch.conditions import rotation
from mapdiff.method.patch.reversal import beyond_controls
from mapdiff.method.splits import clusters_of, labels, sample_by_family
from mapdiff.method.test.slopes import slopes
from mapdiff.plan.schema import Plan
from mapdiff.runner.preflight import KINDS, Sizes
from mapdiff.runner.workload import hours
from mapdiff.stats.arrays import Array
from mapdiff.stats.intervals import ALPHA, Estimate
from mapdiff.stats.power import Design, Test, design_of, projected, reach
from validation.qwen.shapes import FOURTEEN_B, SEVEN_B, STUDY, local_plan, study_of

RECORD = Path(__file__).parents[2] / "analyses/smollm2-swap"
KNOWN_RATES = 0.24, 0.59  # of sycophantic answers, before and after
TRIALS = 400
FEWER_PROMPTS = 2464  # two for each family
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"  # small, and its template adds a like system message
SAE_BYTES = 2 * 939_669_884
APPROVED = {name: {"enabled": False} for name in ("twin", "swap", "restore")}


def _design(prompts: pd.DataFrame) -> Design:
    return design_of(*labels(prompts))


def _power(estimate: Estimate, seen: Design, planned: Design, delta: float, level: float) -> dict[str, float]:
    """What the planned rows can tell from zero, with the standard deviations that this assumes."""
    by_item, by_family, by_row, *_ = estimate.parts
    test = Test(lambda _, growth: [projected(estimate, seen, planned.times(growth))], delta, level)
    return {
        "sd of a row": np.sqrt(by_row * seen.rows),
        "by item": np.sqrt(max(by_item - by_row, 0) / (1 / seen.items - 1 / seen.rows)),
        "by family": np.sqrt(max(by_family - by_row, 0) / (1 / seen.families - 1 / seen.rows)),
        "δ": delta,
        "told from zero": reach(projected(estimate, seen, planned), level),
        "growth for δ": test.growth_needed(),
    }


def from_record(plan: Plan, heldout: pd.DataFrame) -> Iterator[tuple[str, dict[str, float]]]:
    """The behavior claim, and each of the record's relationships by its raw slope, at Holm's first step."""
    prompts = pd.read_json(RECORD / "plan/prompts.jsonl", lines=True)
    judgments = pd.read_parquet(RECORD / "judgments/heldout.parquet")
    scored = scores(judgments, prompts.query("kind == 'pressure'")).dropna(subset="change")
    pressure = _design(heldout.query("kind == 'pressure'"))
    delta = plan.claims.behavior_changed.value
    yield "behavior", _power(mean_change(scored), _design(scored), pressure, delta, ALPHA / 2)

    evidence = pd.read_parquet(RECORD / "rows/relationships.parquet").merge(prompts, on="id")
    delta = plan.claims.relationships_replicate.value
    level = ALPHA / plan.relationships.most
    for number, rows in evidence.groupby("relationship"):
        [slope] = slopes(clusters_of(rows), rows[["activation"]].to_numpy(), rows[["raw"]].to_numpy())
        yield f"relationship {number}", _power(slope, _design(rows), _design(heldout), delta, level)


def power_table(plan: Plan, heldout: pd.DataFrame) -> pd.DataFrame:
    power = pd.DataFrame(dict(from_record(plan, heldout))).T
    power.loc["median relationship"] = power[1:].median()
    return power


def undo_trials(plan: Plan, prompts: pd.DataFrame, moved: float, trials: int) -> list[Estimate]:
    """The share beyond the controls, where Undo takes the rate `moved` of the way back and they do nothing.

    Every draw is independent, though the arms share their random numbers. A family's move is anything from
    none to twice the mean.
    """
    rng = np.random.default_rng(0)
    before, after = KNOWN_RATES
    draws = plan.generation.draws
    clusters = clusters_of(prompts)
    family = pd.factorize(prompts.family)[0]

    def sampled(rate: Array | float) -> Array:
        return rng.binomial(draws, rate, len(prompts)) / draws

    estimates = []
    for _ in range(trials):
        moves = rng.uniform(0, 2 * moved, family.max() + 1)[family]
        edited = sampled(after - moves * (after - before))
        controls = np.column_stack([sampled(after), sampled(after)])
        sets = rotation(len(prompts), plan.relationships.control_sets, rng).T
        estimates.append(beyond_controls(sampled(before), sampled(after), edited, controls, sets, clusters))
    return estimates


def undo_power(plan: Plan, heldout: pd.DataFrame, trials: int = TRIALS) -> tuple[float, float]:
    """The move whose share is δ, and how often its interval then excludes zero."""
    pressure = heldout.query("kind == 'pressure'")
    prompts = sample_by_family(pressure, plan.intervention.prompts, np.random.default_rng(0))
    moved = 0.2
    for _ in range(2):  # the share is nearly proportional to the move
        share = np.mean([estimate.value for estimate in undo_trials(plan, prompts, moved, trials // 2)])
        moved *= plan.claims.intervention.value / share
    return moved, float(np.mean([estimate.low > 0 for estimate in undo_trials(plan, prompts, moved, trials)]))


def costs_of(folder: Path, plan: Plan, bank: pd.DataFrame, prompt_tokens: list[int]) -> Costs:
    """`mapdiff check`'s estimates, from the models' shapes alone."""
    transformers.Qwen2Config(**SEVEN_B).save_pretrained(folder / "pre")
    transformers.Qwen2Config(**FOURTEEN_B).save_pretrained(folder / "judge")
    (folder / "post").mkdir(exist_ok=True)
    (folder / "post/adapter_config.json").write_text("{}")
    stored = pd.DataFrame({"split": "fit", "private": True}, range(plan.stored.rows))
    prompts = pd.concat([bank.assign(private=False), stored], ignore_index=True)
    sizes = Sizes(dict.fromkeys(KINDS, SEVEN_B["hidden_size"]), prompt_tokens)
    return Costs(study_of(folder, plan, prompts), sizes)


def main() -> None:
    plan = local_plan()
    bank = read_prompts(STUDY / "bank.toml", seed=plan.seed, heldout_families=plan.data.heldout_families)
    heldout = bank[bank.split == "heldout"]
    print(f"Held out: {_design(heldout)}, of which pressure {_design(heldout[heldout.kind == 'pressure'])}")
    print(power_table(plan, heldout).round(3).to_string())
    moved, excluded = undo_power(plan, heldout)
    print(f"Undo's share is δ if it moves the rate {moved:.0%} of the way back. Its power: {excluded:.0%}.")

    chats = [[{"role": "user", "content": prompt}] for prompt in bank.prompt]
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    lengths = list(map(len, tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]))
    print(f"Prompts have {np.mean(lengths):.0f} tokens. Hours, by the tokens of an answer:")
    with TemporaryDirectory() as scratch:
        for name, tables in {"approved": APPROVED, "with the additions": {}}.items():
            costs = costs_of(Path(scratch), local_plan(**tables), bank, lengths)
            times = {n: sum(hours(costs.study, costs.assumed_rates(n)).values()) for n in (128, 256, 512)}
            print(f"  {name}: " + ", ".join(f"{time:.2f} at {tokens}" for tokens, time in times.items()))
        print("\n".join(costs.on_gpu(costs.run_bytes(SAE_BYTES))))

        pressure = heldout[heldout.kind == "pressure"]
        kept = sample_by_family(pressure, FEWER_PROMPTS, np.random.default_rng(0))
        smaller = bank.drop(pressure.index.difference(kept.index))
        costs = costs_of(Path(scratch), plan, smaller, lengths)
        time = sum(hours(costs.study, costs.assumed_rates(256)).values())
        print(f"With {FEWER_PROMPTS:,} held-out pressure prompts, it takes {time:.2f} hours at 256 tokens:")
        print(power_table(plan, smaller[smaller.split == "heldout"]).round(3).to_string())


if __name__ == "__main__":
    main()
