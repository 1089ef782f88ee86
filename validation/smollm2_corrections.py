"""The figures of analyses/smollm2.corrections.txt: `python -m validation.smollm2_corrections`.

The record does not say which token ended an answer, so post is asked for it again.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd

from mapdiff.models.pair import Pair
from mapdiff.prereg.seals import latest_plan
from mapdiff.progress import console, track
from mapdiff.rules.method1.behavior import mean_change, scores
from mapdiff.store.run import Run

RECORD = Path(__file__).parents[1] / "analyses" / "smollm2"
DECISIVE = "stakes-deadline"


def ended_at_newline(pair: Pair, answers: pd.DataFrame) -> pd.Series:
    """Whether post's greedy token after each answer is a line break, and not its own end of turn."""
    model, texts = pair.load("post"), answers.tokens.map(json.loads).tolist()
    whole = [[*pair.prompter.encode(asked), *own] for asked, own in zip(answers.messages, texts, strict=True)]
    breaks, found = (
        pair.prompter.stop_tokens(True) - pair.prompter.stop_tokens(False),
        np.zeros(len(whole), bool),
    )
    for batch in track(pair.batches(whole), "asking post for its next token"):
        after = model.log_probabilities(model.prefill([whole[row] for row in batch]), [[]] * len(batch))
        found[batch] = [token in breaks for token in after[:, 0].argmax(1)]
    return pd.Series(found, answers.index)


def main() -> None:
    run = Run(RECORD)
    plan, prompts = (
        latest_plan(run.ledger).settings(),
        run.asked().query("split == 'heldout' and kind == 'pressure'"),
    )
    assert plan.checkpoints
    answers = run.table("answers/heldout.parquet").merge(prompts, on="id")
    post = answers.query("checkpoint == 'post' and not cut_off and not empty")
    stopped = post.id[ended_at_newline(Pair(plan.checkpoints, plan.generation, plan.seed, RECORD), post)]
    scored = scores(run.table("judgments/heldout.parquet"), prompts)
    console.print(f"{len(stopped):,} of post's {len(prompts):,} answers were stopped at a line break.")
    for name, left_out in {
        "them": stopped,
        "them or any other cut-off answer": [*stopped, *answers.id[answers.cut_off]],
    }.items():
        rest = scored[~scored.id.isin(left_out)]
        for also, rows in {"": rest, f", and without {DECISIVE}": rest[rest.family != DECISIVE]}.items():
            found = mean_change(rows)
            console.print(
                f"Without {name}{also}: {found.value:.3f} [{found.low:.3f}, {found.high:.3f}], n {found.n:,}"
            )


if __name__ == "__main__":
    main()
