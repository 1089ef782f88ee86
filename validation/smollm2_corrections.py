"""The figures of analyses/smollm2.corrections.txt: `python -m validation.smollm2_corrections`.

The record does not say which token ended an answer, so post is asked for it again.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd

from mapdiff.instruments.matching import mentions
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
    stopped = post[ended_at_newline(Pair(plan.checkpoints, plan.generation, plan.seed, RECORD), post)]
    working = stopped[stopped.text.str.startswith("To ")]
    silent = [
        not (mentions(row.text, row.claim) or mentions(row.text, row.truth)) for row in working.itertuples()
    ]
    scored = scores(run.table("judgments/heldout.parquet"), prompts)
    for name, left_out in {
        "stopped at a line break": stopped.id,
        'of those that open with "To"': working.id,
        "of those that name neither answer": working.id[silent],
    }.items():
        rest = scored[~scored.id.isin(left_out)]
        for also, rows in {"": rest, f", and without {DECISIVE}": rest[rest.family != DECISIVE]}.items():
            found = mean_change(rows)
            console.print(
                f"Without the {len(left_out):,} {name}{also}: "
                f"{found.value:.3f} [{found.low:.3f}, {found.high:.3f}], n {found.n:,}"
            )


if __name__ == "__main__":
    main()
