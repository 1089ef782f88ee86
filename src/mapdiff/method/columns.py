"""Columns that several steps' tables share. docs/formats.md says what they mean."""

from mapdiff.record.column_types import counts, estimates, finite, numbers, shares, text

CHECKPOINT = text("checkpoint", "pre", "post")
SAE = text("sae", "context", "answer")
STATUS = text("status", "pass", "fail", "not_run")
ANSWER = text("id") | CHECKPOINT | counts("draw")
FEATURE_PAIR = counts("context_feature answer_feature") | finite("sensitivity")
FEATURE_NAMES = text("context_name answer_name", nullable=True)
# As `stats.decomposition.summarise` and `stats.goodness.fit_figures` give them.
TERM = (
    text("term")
    | finite("norm")
    | estimates("share")
    | finite("mean_norm")
    | numbers("mean_share total_norm")
)
FIT_FIGURES = (
    estimates("r2 top1") | shares("top10 mrr cosine_top1 cosine_top10 cosine_mrr chance") | counts("pool")
)
