"""A verified run's tables and records, as the pages use them."""

from functools import cached_property
from typing import Any

import pandas as pd

import mapdiff.method.pipeline  # noqa: F401 (it registers the tables' schemas)
from mapdiff.method.arms.parts import PARTS_OF_CHANGE, trusted_arms, uses_swap
from mapdiff.method.behavior import ROBUSTNESS
from mapdiff.method.instrument import HELDOUT_JUDGMENTS
from mapdiff.record import seals
from mapdiff.record.run import CLAIMS, IMPORT_CHECKS, LEDGER_FILE, RECAPTURE_CHECKS, Run, is_for_site
from mapdiff.record.table_io import validated
from mapdiff.report.sentences import Verdict, worded
from mapdiff.report.text import when
from mapdiff.report.words import Terms, in_words, plan_key, study_title

EARLY = (IMPORT_CHECKS, RECAPTURE_CHECKS, "preview/")
SPLITS = ("fit", "tune", "discovery", "heldout", "unused")

Row = dict[Any, Any]


class Unfinished:
    """A run at any stage. Until it has verdicts, its site holds no prompt, answer or held-out row."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.files = run.ledger.files()
        self.seal = seals.latest_plan(run.ledger)
        self.plan = self.seal.settings()
        self.terms = Terms.of(self.plan)
        self._tables: dict[str, pd.DataFrame] = {}

    @property
    def title(self) -> str:
        return study_title(self.plan.title, self.plan.planted)

    def read(self, name: str) -> pd.DataFrame:
        if name not in self._tables:
            self._tables[name] = self.run.table(name)
        return self._tables[name]

    def table(self, stem: str) -> pd.DataFrame:
        return self.read(f"tables/{stem}.csv")

    def rows(self, stem: str, where: str | None = None) -> list[Row]:
        table = self.table(stem)
        return (table.query(where) if where else table).to_dict("records")

    def if_made(self, name: str) -> pd.DataFrame:
        return self.read(name) if name in self.files else validated(name, pd.DataFrame())

    @cached_property
    def copied(self) -> list[str]:
        """The artifacts that the site holds a copy of."""
        return sorted(name for name in self.files if name.startswith(EARLY))

    @cached_property
    def stored_checks(self) -> pd.DataFrame:
        return pd.concat([self.if_made(IMPORT_CHECKS), self.if_made(RECAPTURE_CHECKS)], ignore_index=True)


class Results(Unfinished):
    def __init__(self, run: Run) -> None:
        decided = run.json(CLAIMS)
        super().__init__(run)
        self.reproduction: bool = decided["reproduction"]
        self.claims: dict[str, Row] = {claim["id"]: claim for claim in decided["claims"]}
        self.gates: dict[str, Row] = {gate["id"]: gate for gate in decided["gates"]}
        for measurement in (row for gate in self.gates.values() for row in gate["measurements"]):
            measurement["what"] = in_words(measurement["what"])
        self.arms = ["pre", *trusted_arms(run), "post"]  # those that answered the held-out prompts
        self.has_twin = "twin" in self.arms
        self.has_hybrids = uses_swap(run)

    @cached_property
    def verdicts(self) -> dict[str, Verdict]:
        return {
            name: worded(claim, self.terms, has_hybrids=self.has_hybrids, has_twin=self.has_twin)
            for name, claim in self.claims.items()
        }

    @property
    def part_slopes(self) -> list[str]:
        """The columns into which a relationship's raw slope is split."""
        if self.has_hybrids:
            return list(PARTS_OF_CHANGE)
        return ["steering", "beyond_twin"] if self.has_twin else []

    @property
    def slopes_beside_raw(self) -> list[str]:
        return self.part_slopes if self.has_hybrids else [*self.part_slopes, "adjusted"]

    @cached_property
    def prompts(self) -> pd.DataFrame:
        return self.run.asked()

    @cached_property
    def splits(self) -> pd.DataFrame:
        # A stored prompt has no family of wording.
        prompts = self.prompts.assign(family=self.prompts.family.mask(self.prompts.private))
        counts = prompts.groupby("split").agg(
            prompts=("id", "size"), facts=("item", "nunique"), families=("family", "nunique")
        )
        return counts.loc[[split for split in SPLITS if split in counts.index]].reset_index()

    @cached_property
    def may_be_truncation(self) -> bool:
        """Whether a supported change in behavior vanishes among the answers that were not cut off."""
        claim = self.claims["behavior_changed"]
        cut_off = self.table("answer_counts").query("split == 'heldout'").cut_off.any()
        if claim["verdict"] != "supported" or not cut_off:
            return False
        whole = self.table("score_checks").query("measure == 'change_when_neither_cut_off'")
        return not (whole.value_low > 0 if claim["estimate"] > 0 else whole.value_high < 0).any()

    @cached_property
    def decisive_family(self) -> Row | None:
        """The first family without which a supported change in behavior is not supported, if any."""
        decisive = self.read(ROBUSTNESS).query("decisive").to_dict("records")
        if self.claims["behavior_changed"]["verdict"] != "supported" or not decisive or self.plan.items_only:
            return None
        scored = self.read(HELDOUT_JUDGMENTS).dropna(subset="score").id
        ids = self.prompts.id[(self.prompts.family == decisive[0]["family"]) & self.prompts.id.isin(scored)]
        return decisive[0] | {"example": ids.min()}

    @cached_property
    def copied(self) -> list[str]:
        return [LEDGER_FILE, *sorted(filter(is_for_site, self.files))]

    @cached_property
    def seals(self) -> list[Row]:
        """Each seal and opening in order, with what an amendment changed."""
        ledger = self.run.ledger
        rows: list[Row] = []
        previous_plan = None
        for entry in ledger.find("plan_sealed", "amended", "candidates_sealed", "opened"):
            row = {
                "event": entry.event,
                "time": when(entry.time),
                "after_opening": any(earlier["event"] == "opened" for earlier in rows),
                "this_run": entry.data.get("run") in (None, seals.run_id(ledger)),
                "path": None if entry.event == "opened" else entry.data["path"],
                "hash": entry.data.get("seal"),
                "timestamp": next((name for name in entry.files if name.endswith(".tsr")), None),
            }
            if entry.event in ("plan_sealed", "amended"):
                plan = seals.read_seal(ledger, entry, seals.PlanSeal)
                if previous_plan:
                    changes = ", ".join(map(plan_key, previous_plan.changes(plan)))
                    row |= {"reason": plan.reason, "changes": changes}
                previous_plan = plan
            rows.append(row)
        return rows

    @cached_property
    def reviews(self) -> list[Row]:
        return [
            {
                "of": entry.data["of"],
                "reviewer": entry.data.get("reviewer"),
                "time": when(entry.time),
                "findings": "\n".join(
                    self.run.path(name).read_text("utf-8", "replace") for name in entry.files
                ),
                "of_these_results": entry.data["subject"] == self.files[CLAIMS],
            }
            for entry in self.run.ledger.find("reviewed")
        ]

    @cached_property
    def stages(self) -> list[Row]:
        entries = self.run.ledger.stages().values()
        return [entry.data | {"time": when(entry.time), "code": entry.data["code"][:12]} for entry in entries]

    @cached_property
    def versions(self) -> dict[str, list[str]]:
        """A run that was resumed may have used several versions of a library."""
        used = pd.DataFrame([stage["versions"] for stage in self.stages])
        return {str(name): list(used[name].dropna().unique()) for name in used}
