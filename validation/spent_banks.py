"""The account against the direct predictor, on a sample of each published study's rows.

The records hold the answers but no states, so those are read again by teacher forcing.
"""

import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from safetensors.numpy import load_file, save

from mapdiff.files import write_atomic
from mapdiff.legacy import open_record
from mapdiff.legacy.run import OldRun
from mapdiff.method.capture import ANSWERS, at, in_order
from mapdiff.method.features.saes import load_saes
from mapdiff.method.predict.account import ACCOUNT, load_accounts
from mapdiff.method.predict.heldout import account_curve
from mapdiff.method.splits import load_split, sample_by_family
from mapdiff.models.pair import Pair
from mapdiff.plan.schema import Checkpoints, Generation
from mapdiff.progress import track
from mapdiff.record.run import PARTS
from mapdiff.stats.arrays import Array
from mapdiff.stats.goodness import fit_by_row
from mapdiff.stats.ridge import tuned_ridge
from mapdiff.stats.states import CHECKPOINTS, States
from validation.measures import Estimated, at_least
from validation.memory import StatesInMemory
from validation.trials import Outcomes

ANALYSES = Path(__file__).parents[1] / "analyses"
RECORDS = ("smollm2", "smollm2-swap")
ROWS = {"fit": 1200, "tune": 120, "discovery": 120, "heldout": 360}  # spread over the families

ACCOUNT_SHARE = [
    Estimated(
        "its R² as a share of the direct predictor’s",
        lambda trials: trials[["share_of_direct", "share_of_direct_low", "share_of_direct_high"]].iloc[0],
        at_least(0.5),
    )
]


def account_trial(name: str, work: Path, seed: int) -> Outcomes:
    """`seed` is that of the SAEs, and of the account's folds."""
    run = StatesInMemory(*sampled_states(name, work), seed)
    run.run("maps", "context-sae", "answer-sae", "account")
    fit, tune, heldout = (load_split(run, split).states for split in ("fit", "tune", "heldout"))
    direct = tuned_ridge(_contexts(fit), fit.answer_change, _contexts(tune), tune.answer_change)
    curve = account_curve(
        {ACCOUNT: load_accounts(run)[ACCOUNT]},
        load_split(run, "heldout").encoded(load_saes(run)),
        direct=fit_by_row(direct(_contexts(heldout)), heldout.answer_change),
    )
    return curve.iloc[-1].to_dict()


def _contexts(states: States) -> Array:
    return np.hstack([states.context_pre, states.context_post])


def sampled_states(name: str, work: Path) -> tuple[pd.DataFrame, dict[str, Array]]:
    """The sample's prompts, and both checkpoints' states on their own answers. They are kept in `work`."""
    record = open_record(ANALYSES / name)
    pair = pair_of(record)
    rng = np.random.default_rng(0)
    by_split = record.prompts.groupby("split")
    prompts = pd.concat(
        [sample_by_family(by_split.get_group(split), rows, rng) for split, rows in ROWS.items()],
        ignore_index=True,
    )
    token_ids = [pair.prompter.encode(messages) for messages in prompts.messages]
    stored = pd.concat([record.table(ANSWERS.format(part)) for part in PARTS]).set_index(["checkpoint", "id"])
    answers = {c: stored.tokens[c][prompts.id].map(json.loads).tolist() for c in CHECKPOINTS}

    def read(batch: Array) -> dict[str, Array]:
        states = {}
        for c, model in pair.checkpoints.items():
            prefix = model.prefill(at(token_ids, batch), for_replay=True)
            trace = model.replay(prefix, np.arange(len(batch)), at(answers[c], batch))
            states |= {f"context_{c}": trace.context, f"answer_{c}": pair.pool(trace, prefix)[0]}
        return states

    batches = pair.batches(token_ids)
    return prompts, kept_in(
        work, "states", lambda: in_order([*map(read, track(batches, "reading"))], batches)
    )


def pair_of(record: OldRun) -> Pair:
    plan = record.plan
    return Pair(
        Checkpoints(**plan["checkpoints"]), Generation(**plan["generation"]), plan["seed"], record.folder
    )


def kept_in(folder: Path, name: str, compute: Callable[[], dict[str, Array]]) -> dict[str, Array]:
    """The arrays, which are computed only if the folder lacks them."""
    if not (path := folder / f"{name}.safetensors").is_file():
        write_atomic(path, save({key: np.ascontiguousarray(array) for key, array in compute().items()}))
    return load_file(path)
