"""A verified run's tables and records, as the pages use them."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd

import mapdiff.method.pipeline  # noqa
from mapdiff.method.arms.hybrids import uses_swap
from mapdiff.method.behavior import ROBUSTNESS
from mapdiff.method.claims import cited_tables
from mapdiff.method.instrument import HELDOUT_JUDGMENTS
from mapdiff.method.patch.conditions import ARMS
from mapdiff.record import seals
from mapdiff.record.run import CLAIMS, IMPORT_CHECKS, LEDGER_FILE, RECAPTURE_CHECKS, Run, is_for_site
from mapdiff.record.table_io import validated
from mapdiff.report.text import when
from mapdiff.report.words import Terms

if TYPE_CHECKING:
    from mapdiff.report.features import Features

EARLY = (IMPORT_CHECKS, RECAPTURE_CHECKS, "preview/")


class Unfinished:
    """A run at any stage. Until it has verdicts, its site holds no prompt, answer or held-out row."""

    def __init__(self, run: Run) -> None:
        self.run, self.files = run, run.ledger.files()
        self._tables: dict[str, pd.DataFrame] = {}
        self.seal = seals.latest_plan(run.ledger)
        self.plan = self.seal.settings()
        self.terms = Terms.of(self.plan)

    def read(self, name: str) -> pd.DataFrame:
        if name not in self._tables:
            self._tables[name] = self.run.table(name)
        return self._tables[name]

    def table(self, stem: str) -> pd.DataFrame:
        return self.read(f"tables/{stem}.csv")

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
        self.claims: dict[str, dict[str, Any]] = {claim["id"]: claim for claim in decided["claims"]}
        self.gates: dict[str, dict[str, Any]] = {gate["id"]: gate for gate in decided["gates"]}

    @cached_property
    def features(self) -> "Features":
        from mapdiff.report.features import Features

        return Features(self)

    @cached_property
    def swapped(self) -> bool:
        """Whether the writer slope decides, as it does under method 2 with hybrids that pass their gate."""
        return self.plan.method > 1 and uses_swap(self.run)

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
        order = [
            split for split in ("fit", "tune", "discovery", "heldout", "unused") if split in counts.index
        ]
        return counts.loc[order].reset_index()

    @cached_property
    def may_be_truncation(self) -> bool:
        """Whether a supported change in behavior vanishes among the answers that were not cut off."""
        claim = self.claims["behavior_changed"]
        cut_off = self.table("answer_counts").query("split == 'heldout'").cut_off.any()
        if claim["verdict"] != "supported" or not cut_off:
            return False
        whole = self.table("score_checks").query("measure == 'change_when_neither_cut_off'")
        return not (whole.value_low > 0 if claim["estimate"] > 0 else whole.value_high < 0).any()

    def away_from_pre(self, claim: str) -> bool:
        """Whether an edit's sealed direction, set on discovery rows, leads away from pre where it is made."""
        if self.plan.method == 1 or not (arm := next((arm for arm in ARMS if arm.claim == claim), None)):
            return False
        rows = self.table("reversal")
        return bool((rows.gap[rows.edit == arm.name] * arm.direction(self.run) < 0).any())

    @cached_property
    def predictor(self) -> str:
        """The row of the baselines' table that the claims on prediction are about."""
        return "account" if self.plan.method > 1 else "relationships"

    @cached_property
    def robustness(self) -> pd.DataFrame:
        """The leave-one-family-out table. Release 0.1.0 did not store it, so it is derived for its runs."""
        if ROBUSTNESS in self.files:
            return self.read(ROBUSTNESS)
        return validated(ROBUSTNESS, cited_tables(self.run, self.plan)[ROBUSTNESS])

    @cached_property
    def decisive_family(self) -> dict[str, Any] | None:
        """The first family without which a supported change in behavior is not supported, if any."""
        decisive = self.robustness.query("decisive").to_dict("records")
        if self.claims["behavior_changed"]["verdict"] != "supported" or not decisive or self.plan.items_only:
            return None
        scored = self.read(HELDOUT_JUDGMENTS).dropna(subset="score").id
        own = self.prompts.id[(self.prompts.family == decisive[0]["family"]) & self.prompts.id.isin(scored)]
        return decisive[0] | {"example": own.min()}

    @cached_property
    def copied(self) -> list[str]:
        return [LEDGER_FILE, *sorted(filter(is_for_site, self.files))]

    @cached_property
    def seals(self) -> list[dict[str, Any]]:
        """Each seal and opening in order, with what an amendment changed."""
        ledger, rows, previous, opened = self.run.ledger, [], None, False
        for entry in ledger.find("plan_sealed", "amended", "candidates_sealed", "opened"):
            row: dict[str, Any] = {"event": entry.event, "time": when(entry.time), "after_opening": opened}
            row |= {"path": None, "hash": None, "timestamp": None, "reason": None, "changes": None}
            row["this_run"] = entry.data.get("run") in (None, seals.run_id(ledger))
            if entry.event == "opened":
                opened = True
            else:
                stamp = next((name for name in entry.files if name.endswith(".tsr")), None)
                row |= {"path": entry.data["path"], "hash": entry.data["seal"], "timestamp": stamp}
            if entry.event in ("plan_sealed", "amended"):
                seal = seals.read_seal(ledger, entry, seals.PlanSeal)
                if previous:
                    row |= {"reason": seal.reason, "changes": ", ".join(previous.changes(seal))}
                previous = seal
            rows.append(row)
        return rows

    @cached_property
    def reviews(self) -> list[dict[str, Any]]:
        rows = []
        for entry in self.run.ledger.find("reviewed"):
            texts = (self.run.path(name).read_text("utf-8", "replace") for name in entry.files)
            rows.append(
                {key: entry.data.get(key) for key in ("of", "reviewer", "waiver")}
                | {"time": when(entry.time), "findings": "\n".join(texts)}
                | {"of_these_results": entry.data["subject"] == self.files[CLAIMS]}
            )
        return rows

    @cached_property
    def stages(self) -> list[dict[str, Any]]:
        entries = self.run.ledger.stages().values()
        return [entry.data | {"time": when(entry.time), "code": entry.data["code"][:12]} for entry in entries]

    @cached_property
    def versions(self) -> dict[str, list[str]]:
        """A run that was resumed may have used several versions of a library."""
        used = pd.DataFrame([stage["versions"] for stage in self.stages])
        return {name: list(used[name].dropna().unique()) for name in used}
