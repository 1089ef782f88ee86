"""A finding as data, which applies to new prompts with nothing fitted again."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mapdiff.errors import Refusal
from mapdiff.explore.findings import Change, Trigger, terms_of
from mapdiff.explore.folder import FINDINGS, PROBES, Folder
from mapdiff.explore.measures import Evidence, Measure
from mapdiff.explore.triggers import Probe
from mapdiff.stats.arrays import Array
from mapdiff.stats.ngrams import LONGEST_SHOWN


@dataclass(frozen=True)
class Rule:
    trigger: Trigger
    measure: Measure
    sign: int

    def fires(self, evidence: Evidence) -> Array:
        if self.trigger.probe:
            return self.trigger.probe.fires(evidence.contexts)
        wanted = set(self.trigger.terms)
        return np.array(
            [not wanted or bool(wanted & terms) for terms in terms_of(evidence.prompts, LONGEST_SHOWN)]
        )

    def response(self, evidence: Evidence) -> tuple[Array, Array]:
        """Pre's and post's values, NaN on prompts that do not probe it."""
        prompts = evidence.prompts
        return self.measure.values(prompts, evidence.pre), self.measure.values(prompts, evidence.post)

    def on(self, evidence: Evidence) -> Change:
        """The change on prompts that no search has seen, so that all of them test it."""
        before, after = self.response(evidence)
        return Change(
            trigger=self.trigger,
            inside=self.fires(evidence) & np.isfinite(before + after),
            measure=self.measure,
            sign=self.sign,
            before=before,
            after=after,
            least=self.measure.least,
            items=evidence.prompts.item.to_numpy(str),
            test=np.ones(len(before), bool),
        )


def columns_of(change: Change) -> dict[str, Any]:
    """What a table's row holds of the rule. Its probe is among `probe_arrays`."""
    measure = change.measure
    trigger = {"trigger": change.trigger.kind, "terms": "\n".join(change.trigger.terms)}
    return trigger | {
        "words": measure.words,
        "opening": measure.opening,
        "tokens": measure.tokens,
        "sign": change.sign,
    }


def probe_arrays(findings: list[Change]) -> dict[str, Array]:
    return {
        f"{rank}.{name}": array
        for rank, finding in enumerate(findings, 1)
        if finding.trigger.probe
        for name, array in finding.trigger.probe._asdict().items()
    }


def stored_rules(folder: Folder, table: str = FINDINGS) -> dict[int, Rule]:
    """The rules of the findings, or of the changes on all prompts, by rank."""
    if folder.finished().format == 1:
        raise Refusal(
            f"Release 0.2.0 made {folder.path}, and stored its findings only as sentences. "
            "Explore the pair again, into a new folder."
        )
    probes = folder.arrays(PROBES)
    rules = {}
    for row in folder.table(table).to_dict("records"):
        rank = int(row["rank"])
        has_probe = row.get("trigger") == "probe"
        probe = Probe(*(probes[f"{rank}.{name}"] for name in Probe._fields)) if has_probe else None
        measure = Measure(row["kind"], row["words"], bool(row["opening"]), int(row["tokens"]))
        rules[rank] = Rule(Trigger(row.get("terms", "").splitlines(), probe), measure, int(row["sign"]))
    return rules
