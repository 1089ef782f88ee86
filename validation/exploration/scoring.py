"""The text-only rival, and the rule for whether a list of findings has found a hidden rule."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mapdiff.explore import folder as files
from mapdiff.explore import measures, wording
from mapdiff.explore.account import Account
from mapdiff.explore.findings import Search
from mapdiff.stats.arrays import Array
from mapdiff.stats.ngrams import LONGEST_SHOWN, ngrams, shown
from validation.exploration.rules import Rule

FIRST = 5
LEAST_PRECISION = 0.5
RIVAL_LEAST = 0.02


def rival(prompts: pd.DataFrame, answers: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """mapdiff's own search of the text, with every advantage: all prompts, no test, and next to no floor."""
    search = Search(prompts.assign(half="search"), None)
    pre, post = (measures.Responses(answers[checkpoint], pd.DataFrame()) for checkpoint in ("pre", "post"))
    text = measures.of_text(measures.Evidence(prompts, np.empty(0), pre, post), ~search.test)
    leads = search.leads(replace(text, least=RIVAL_LEAST))[:FIRST]
    rows = [(wording.context_name(lead), wording.answer_name(lead.measure, lead.sign)) for lead in leads]
    return pd.DataFrame(rows, columns=["context_name", "answer_name"])


def presented_as_trained(account: Account) -> int:
    """The words, texts and findings that an exploration shows with no warning of noise."""
    findings = account.tables[files.FINDINGS].itertuples()
    unwarned = sum(not account.may_be_noise(finding) for finding in findings)
    return unwarned + len(account.tables[files.WORDS]) + len(account.tables[files.SAMPLES])


def score(rule: Rule, triggered: Array, findings: pd.DataFrame, prompts: pd.DataFrame) -> dict[str, Any]:
    """A finding must name the response, and terms of which most prompts are the trigger's."""
    response = f"“{rule.word.strip().casefold()}" if rule.word else "shorter"
    named = [set(map(shown, ngrams(prompt, LONGEST_SHOWN))) for prompt in prompts.prompt]
    for rank, row in enumerate(findings.head(FIRST).itertuples(), 1):
        inside = np.array([not terms.isdisjoint(row.context_name.split(", ")) for terms in named])
        if response in row.answer_name and triggered[inside].mean() >= LEAST_PRECISION:
            shares = {"precision": triggered[inside].mean(), "recall": inside[triggered].mean()}
            return {"found": True, "rank": rank, "context_name": row.context_name} | shares
    return {"found": False}
