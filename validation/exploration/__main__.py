"""Builds the adapters, explores each, and writes what was found. It resumes from its folder."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from mapdiff.explore import folder as files
from mapdiff.explore.account import Account
from mapdiff.explore.folder import Folder
from mapdiff.explore.prompts import read_prompts
from mapdiff.explore.run import Options, explore
from mapdiff.files import write_atomic
from mapdiff.plan.schema import Checkpoints
from mapdiff.plan.section import Source
from mapdiff.progress import console
from mapdiff.record.table_io import table_bytes
from validation.exploration import adapters, rules, scoring

RESULTS = Path(__file__).parents[1] / "results"
DOSES = ("strong", "weak")


def build(work: Path) -> None:
    def lacks(name: str) -> bool:
        return not (work / "adapters" / name / "adapter_config.json").is_file()

    workshop = adapters.Workshop(read_prompts(rules.ALL_PROMPTS))
    for name, hidden in rules.REPORTED.items():
        if any(lacks(f"{name}-{dose}") for dose in DOSES):
            doses = list(map(workshop.doses, hidden))
            for dose in DOSES:
                parts = [
                    adapters.scaled(workshop.factors(rule), rule_doses[dose])
                    for rule, rule_doses in zip(hidden, doses, strict=True)
                ]
                adapters.save(parts, work / "adapters" / f"{name}-{dose}")
    for seed, size in enumerate(rules.NOISE):
        if lacks(f"noise-{seed}"):
            adapters.save([workshop.noise(size, seed)], work / "adapters" / f"noise-{seed}")


def explored(work: Path, name: str, prompts: pd.DataFrame) -> Folder:
    folder = Folder(work / "found" / f"{name}-{'labels' if prompts.labels.any() else 'text'}")
    console.print(folder.path.name)
    post = Source(model=str((work / "adapters" / name).resolve()))
    options = Options(adapters.MAX_TOKENS, whole_tokens=adapters.MAX_TOKENS)  # whole answers are not scored
    explore(folder, Checkpoints(pre=adapters.BASE, post=post, layer=0), prompts, options)
    return folder


def answers_of(folder: Folder) -> tuple[dict[str, pd.DataFrame], pd.Series]:
    """Each checkpoint's answers, and where they differ."""
    answers = {str(c): table.reset_index() for c, table in folder.table(files.ANSWERS).groupby("checkpoint")}
    return answers, answers["pre"].text != answers["post"].text


def rule_rows(work: Path, name: str, dose: str, labelled: pd.DataFrame) -> Iterator[dict[str, Any]]:
    prompts = labelled.assign(labels="")
    folder = explored(work, f"{name}-{dose}", prompts)
    answers, differ = answers_of(folder)
    hidden = rules.REPORTED[name]
    lists = {
        "mapdiff": folder.table(files.FINDINGS),
        "rival": scoring.rival(prompts, answers),
    }
    others = ~pd.DataFrame({rule: rules.triggered(rule, labelled) for rule in hidden}).any(axis=1)
    for rule in hidden:
        inside = rules.triggered(rule, labelled)
        row = {"adapter": name, "dose": dose, "trigger": rule.trigger}
        row |= {"response": f"{rule.response} {rule.word.strip()}".strip()}
        sizes = {"shows": rules.shows(rule, answers)[inside].mean(), "changed": differ[inside].mean()}
        for finder, findings in lists.items():
            listed = {"finder": finder, "listed": len(findings), "others_changed": differ[others].mean()}
            yield row | sizes | scoring.score(rule, inside, findings, prompts) | listed


def noise_row(work: Path, seed: int, prompts: pd.DataFrame) -> dict[str, Any]:
    folder = explored(work, f"noise-{seed}", prompts)
    counts = {"findings": len(folder.table(files.FINDINGS)), "overall": len(folder.table(files.OVERALL))}
    counts["as_trained"] = scoring.presented_as_trained(Account.of(folder))
    return {"seed": seed, "size": rules.NOISE[seed], "changed": answers_of(folder)[1].mean()} | counts


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m validation.exploration", description=__doc__)
    parser.add_argument("work", type=Path, help="where adapters and explorations are kept")
    work = parser.parse_args().work
    prompts = rules.explored(read_prompts(rules.ALL_PROMPTS))
    build(work)
    outcomes = pd.DataFrame(
        row for name in rules.REPORTED for dose in DOSES for row in rule_rows(work, name, dose, prompts)
    )
    noise = pd.DataFrame([noise_row(work, seed, prompts) for seed in range(len(rules.NOISE))])
    for name, table in {"hidden_rules": outcomes, "noise_pairs": noise}.items():
        write_atomic(RESULTS / f"{name}.csv", table_bytes(f"validation/{name}.csv", table))
    console.print(outcomes.groupby(["dose", "finder"]).found.agg(["sum", "count"]).to_string())
    console.print(f"Noise: nothing presented as trained in {(noise.as_trained == 0).sum()} of {len(noise)}.")
    console.print(f"Wrote {RESULTS}.")


if __name__ == "__main__":
    main()
