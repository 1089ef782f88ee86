"""The two SAEs, and their fitness on both checkpoints."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from mapdiff.engine.stage_run import StageRun
from mapdiff.maths import sae_fitness
from mapdiff.maths.features import Codes, Encoded, Saes
from mapdiff.maths.sae import Sae
from mapdiff.maths.states import CHECKPOINTS
from mapdiff.models.embedding import embed
from mapdiff.rules.method1.behavior import scores
from mapdiff.saes.formats import load_sae, sae_files
from mapdiff.saes.train import train_sae
from mapdiff.stages.artifacts import Split, load_saes, load_split
from mapdiff.stages.maps import table_name
from mapdiff.stages.splice import splice

FEWEST_IN_CLASS = 8
# A probe that beats its null on the states by luck alone would then fail on the codes, and fail the gate.
CLEAR_MARGIN = 0.05
FEWEST_FEATURES = 5  # with fewer, no pairing of features is rare enough to beat the null

Finding = dict[str, Any]


def sae(run: StageRun, kind: str) -> None:
    if folder := run.study("saes").supplied_sae(kind):
        model = load_sae(folder, run.study().layer)
    else:
        fit, how = load_split(run, "fit").arrays, run.plan.saes
        states = np.vstack([fit[f"{kind}_{c}"] for c in CHECKPOINTS])
        model = train_sae(states, width=how.width, k=how.k, steps=how.steps, seed=run.plan.seed)
    for name, content in sae_files(model).items():
        run.write(f"saes/{kind}/{name}", content)


def reconstruction(run: StageRun, split: str) -> None:
    rows = load_split(run, split).encoded(load_saes(run))
    run.write_table(table_name("sae_reconstruction", split), reconstruction_table(rows))


def reconstruction_table(rows: Encoded) -> pd.DataFrame:
    table = []
    for kind in Saes._fields:
        figures = sae_fitness.reconstruction(getattr(rows, kind), rows.states.clusters)
        table += [{"sae": kind, "checkpoint": c, **f} for c, f in zip(CHECKPOINTS, figures, strict=True)]
    return pd.DataFrame(table)


def semantics(run: StageRun) -> None:
    """Probes, coherence of top examples and the splice, on discovery rows, which training never saw."""
    rows, saes = load_split(run, "discovery"), load_saes(run)
    prompts = scores(run.table("judgments/development.parquet"), rows.prompts)
    findings: list[Finding] = []
    for kind in Saes._fields:
        codes = getattr(rows.encoded(saes), kind)
        found = [*_probes(run, prompts, codes), *_examples(run, prompts, kind, codes)]
        findings += [{"sae": kind} | finding for finding in found]
    findings += [{"sae": "context"} | _splice(run, rows, saes.context, c) for c in CHECKPOINTS]
    table = pd.DataFrame(
        findings, columns=["sae", "checkpoint", "check", "status", "value", "null", "on_states", "note"]
    )
    run.write_table("tables/sae_semantics.csv", table)


def _measured(checkpoint: str, name: str, check: sae_fitness.Check, **more: Any) -> Finding:
    status = "pass" if check.passes else "fail"
    return {"checkpoint": checkpoint, "check": name, "status": status, **vars(check), **more}


def _not_run(checkpoint: str, name: str, why: str, **more: Any) -> Finding:
    return {"checkpoint": checkpoint, "check": name, "status": "not_run", "note": why, **more}


def _probes(run: StageRun, prompts: pd.DataFrame, codes: Codes) -> Iterator[Finding]:
    for c, states in zip(CHECKPOINTS, codes.states, strict=True):
        agrees = (prompts[c] > 0.5).astype("string").where(prompts[c].notna())
        features = codes.sae.in_state_units(getattr(codes, c))
        for label, values in {"topic": prompts.topic, "style": prompts["style"], "behavior": agrees}.items():
            name = f"{label}_probe"
            keep = (values.map(values.value_counts()).fillna(0) >= FEWEST_IN_CLASS).to_numpy(bool)
            labels, items = values[keep].to_numpy(str), prompts.item[keep].to_numpy(str)
            if len(set(labels)) < 2 or len(set(items)) < 2:
                yield _not_run(c, name, "The rows have fewer than two common labels.")
                continue
            full, coded = (
                sae_fitness.probe(x[keep], labels, items, run.rng(name)) for x in (states, features)
            )
            if full.value > full.null + CLEAR_MARGIN:
                yield _measured(c, name, coded, on_states=full.value)
            else:
                yield _not_run(
                    c, name, "The states themselves do not clearly carry this label.", on_states=full.value
                )


def _examples(run: StageRun, prompts: pd.DataFrame, kind: str, codes: Codes) -> Iterator[Finding]:
    embedder, features = run.plan.saes.embedder, sae_fitness.with_examples(codes.pre, codes.post)
    texts = dict.fromkeys(CHECKPOINTS, prompts.prompt)
    if kind == "answer":
        first = (
            run.table("answers/development.parquet").query("draw == 0").set_index(["checkpoint", "id"]).text
        )
        texts = {c: first[c].reindex(prompts.id) for c in CHECKPOINTS}
    obstacles = {
        "The plan names no embedder.": embedder is None,
        "The answers' text is not given.": any(text.isna().all() for text in texts.values()),
        "Too few features fire often enough on both checkpoints.": len(features) < FEWEST_FEATURES,
    }
    if why := next((why for why, stands in obstacles.items() if stands), None):
        yield from (_not_run(c, "coherence", why) for c in CHECKPOINTS)
        yield _not_run("both", "consistency", why)
        return
    assert embedder
    vectors = np.split(embed(embedder, run.base, pd.concat(texts.values()).fillna("").tolist()), 2)
    examples = []
    for c, embeddings in zip(CHECKPOINTS, vectors, strict=True):
        top = sae_fitness.top_rows(getattr(codes, c), features)
        examples.append(embeddings[top])
        yield _measured(c, "coherence", sae_fitness.coherence(top, embeddings, run.rng("coherence")))
    yield _measured(
        "both", "consistency", sae_fitness.consistency(examples[0], examples[1], run.rng("consistency"))
    )


def _splice(run: StageRun, rows: Split, sae: Sae, checkpoint: str) -> Finding:
    check, note = splice(run, rows, sae, checkpoint)
    if check is None:
        return _not_run(checkpoint, "splice", note)
    return _measured(checkpoint, "splice", check, note=note)
