"""Names and examples of the features that a site shows. Method 1 stored none, so they are computed here."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import pandas as pd

from mapdiff.method import names as feature_names
from mapdiff.method.names import FEATURE_EXAMPLES, NAMES, Rows, phrases, with_names
from mapdiff.method.search.candidates import CANDIDATES
from mapdiff.method.test.heldout import RELATIONSHIP_ROWS
from mapdiff.plan.analysis import Names
from mapdiff.record.run import PARTS
from mapdiff.record.table_io import validated
from mapdiff.report.results import Results
from mapdiff.saes.formats import load_sae
from mapdiff.stats.arrays import Array
from mapdiff.stats.states import CHECKPOINTS

STATES = "states/development.safetensors"
KINDS = ("context", "answer")


class Features:
    def __init__(self, results: Results) -> None:
        self._results, self.stored = results, results.plan.method > 1
        self.from_states = not (self.stored or results.run.fault(STATES))
        self.source = NAMES if self.stored else "derived/names.csv"

    @cached_property
    def _tables(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        if self.stored:
            return self._results.read(NAMES), self._results.read(FEATURE_EXAMPLES)
        answers, how = pd.concat(self._results.read(f"answers/{part}.parquet") for part in PARTS), Names()
        names, examples = list[dict](), list[dict]()
        for kind in KINDS if len(self._results.read(CANDIDATES)) else ():
            features, (fit, *others) = (self._in_states if self.from_states else self._in_test_rows)(kind)
            names += feature_names.named(kind, features, fit, others, answers, how.terms, how.least_auc.value)
            examples += feature_names.examples(kind, features, others[-1])
        return validated(NAMES, pd.DataFrame(names)), validated(FEATURE_EXAMPLES, pd.DataFrame(examples))

    @property
    def names(self) -> pd.DataFrame:
        return self._tables[0]

    @property
    def examples(self) -> pd.DataFrame:
        return self._tables[1]

    def _in_states(self, kind: str) -> tuple[Array, list[Rows]]:
        """Every feature of the shortlist, on the rows that method 2 would use."""
        run, prompts = self._results.run, self._results.prompts
        prompts, states = prompts[prompts.split.isin(PARTS["development"])], run.arrays(STATES)
        features = np.unique(self._results.table("shortlist")[f"{kind}_feature"].to_numpy(int))
        sae, answered = (
            load_sae(run.folder / "saes" / kind),
            np.isfinite(states["answer_pre"] + states["answer_post"])[:, 0],
        )
        splits = ((prompts.split == split).to_numpy(bool) & answered for split in PARTS["development"])
        return features, [
            Rows(
                prompts[own], np.stack([sae.codes(states[f"{kind}_{c}"][own], features) for c in CHECKPOINTS])
            )
            for own in splits
        ]

    def _in_test_rows(self, kind: str) -> tuple[Array, list[Rows]]:
        """The frozen features, named on the discovery rows and scored on the held-out ones."""
        pairs = self._results.read(CANDIDATES).drop_duplicates(f"{kind}_feature")

        def rows(name: str) -> Rows:
            column = "activation" if kind == "context" else "gated"
            wide = self._results.read(name).pivot(index="id", columns="relationship", values=column)
            prompts = self._results.prompts.set_index("id").loc[wide.index].reset_index()
            found = wide[pairs.relationship].to_numpy(float)
            # Only an answer feature's change was kept. The side that it fell from, or rose to, fired.
            sides = (
                [found, found] if kind == "context" else [np.where(x < 0, np.nan, x) for x in (-found, found)]
            )
            return Rows(prompts, np.stack(sides))

        return pairs[f"{kind}_feature"].to_numpy(int), [
            rows("frozen/test_rows.parquet"),
            rows(RELATIONSHIP_ROWS),
        ]

    @cached_property
    def relationships(self) -> pd.DataFrame:
        """The test's table, with names, a `sentence`, and the two shares that it compares."""
        table = self._results.table("relationships")
        if self.stored:
            return table.assign(before=table.share_pre, after=table.share_post)
        table = with_names(table, self.names)
        return table.join(pd.DataFrame(self._described(table), columns=["before", "after", "sentence"]))

    def _described(self, table: pd.DataFrame) -> Iterator[tuple[float, float, str]]:
        rows = self._results.read(RELATIONSHIP_ROWS)
        for pair in table.itertuples():
            own, (context, answer) = rows[rows.relationship == pair.relationship], phrases(pair)
            moved, way = own.gated * pair.sensitivity > 0, "gains" if pair.sensitivity > 0 else "loses"
            elsewhere, here = moved[own.activation <= 0].mean(), moved[own.activation > 0].mean()
            if pd.isna(here):
                yield (
                    np.nan,
                    np.nan,
                    f"No held-out prompt has {context}, so its link to {answer} was not tested.",
                )
                continue
            rest = f", against {elsewhere:.0%} of other prompts" if pd.notna(elsewhere) else ""
            yield (
                elsewhere,
                here,
                f"On {here:.0%} of prompts with {context}, post’s answer {way} {answer}{rest}.",
            )
