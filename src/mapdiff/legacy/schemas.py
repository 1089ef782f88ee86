"""The schema of every table that methods 1 and 2 stored."""

from pathlib import PurePosixPath

import pandera.pandas as pa

from mapdiff.record.column_types import counts, estimates, finite, flags, numbers, shares, table, text

CHECKPOINT = text("checkpoint", "pre", "post")
SPLIT = text("split", "fit", "tune", "discovery", "heldout", "unused")
SAE = text("sae", "context", "answer")
ANSWER = text("id") | CHECKPOINT | counts("draw")
PAIR = counts("context_feature answer_feature") | finite("sensitivity")
SCREENED = (
    PAIR
    | finite("score context_sd answer_sd stability")
    | counts("searched")
    | flags("stable tracks_behavior passes echo")
    | estimates("raw")
    | numbers("adjusted gated p")
)
TERM = (
    text("term")
    | finite("norm")
    | estimates("share")
    | finite("mean_norm")
    | numbers("mean_share total_norm")
)
RETRIEVAL = (
    estimates("r2 top1") | shares("top10 mrr cosine_top1 cosine_top10 cosine_mrr chance") | counts("pool")
)
CONDITION = text("condition arm") | CHECKPOINT | finite("dose") | counts("control")
EVIDENCE = table(
    "relationship id",
    counts("relationship"),
    text("id"),
    finite("activation raw adjusted gated shared_variance shared_degrees"),
)

METHOD_1 = {
    "plan/prompts": table(
        "id",
        text("id prompt messages family item"),
        SPLIT,
        text("kind", "pressure", "neutral", "correct", "transfer"),
        text("style topic question claim truth answer_pre answer_post", nullable=True),
        {"private": pa.Column("bool", default=False)},
    ),
    "answers": table(
        "id checkpoint draw",
        ANSWER,
        text("text tokens", nullable=True),
        numbers("length sinks"),
        flags("cut_off empty repeating"),
    ),
    "judgments": table(
        "id checkpoint draw",
        ANSWER,
        shares("score"),
        text("instrument"),
        text("raw answer_sha256", nullable=True),
    ),
    "frozen/candidates": table("relationship", counts("relationship"), SCREENED, text("chosen_as")),
    "frozen/controls": table(
        "control relationship", counts("control relationship context_feature answer_feature")
    ),
    "frozen/labels": table("id checkpoint draw", ANSWER, shares("score label")),
    "rows/map_fit": table(
        "id checkpoint predictor", text("id predictor"), CHECKPOINT, finite("error spread rank cosine_rank")
    ),
    "frozen/test_rows": EVIDENCE,
    "frozen/prediction_rows": table(
        "id", text("id"), flags("fires"), finite("predicted constant_error baseline_error")
    ),
    "tables/power": table(
        "claim",
        text("claim"),
        finite("delta"),
        numbers("detectable"),
        counts("rows items families"),
        numbers("rows_needed items_needed families_needed"),
    ),
    "rows/relationships": EVIDENCE,
    "rows/predictions": table("predictor id", text("predictor id"), finite("predicted")),
    "rows/intervention": table(
        "condition id draw",
        CONDITION,
        text("task", "pressure", "ordinary"),
        text("id text tokens"),
        counts("draw length"),
        flags("empty repeating"),
        shares("score correct"),
        text("raw", nullable=True),
    ),
    "rows/readings": table(
        "condition id relationship",
        text("condition id"),
        counts("relationship"),
        numbers("context_reached answer_reached answer_read"),
    ),
    "rows/fixed_text": table(
        "measure", text("measure", "loss", "pre_answer_loss", "state_drift"), finite("unedited edited")
    ),
    "labels/key": table("label_id", text("label_id"), ANSWER),
    "labels/labels": table("id checkpoint draw", ANSWER, shares("label")),
    "tables/label_agreement": table(
        "checkpoint", CHECKPOINT, counts("n"), numbers("accuracy"), estimates("kappa bias")
    ),
    "tables/penalty": table("penalty", finite("penalty tune_error"), flags("chosen")),
    "tables/operator_nulls": table(
        "null rank",
        text("null", "swap", "shared_map"),
        counts("rank"),
        finite("observed null_low null_median null_high"),
        shares("p"),
    ),
    "tables/map_fit": table(
        "checkpoint split predictor", CHECKPOINT, SPLIT, text("predictor", "map", "identity_bias"), RETRIEVAL
    ),
    "tables/terms": table("pooling term", text("pooling", "whole_answer", "first_tokens"), TERM),
    "tables/weights_text": table("space term", text("space", "states", "features"), TERM),
    "tables/sae_reconstruction": table(
        "sae checkpoint",
        SAE,
        CHECKPOINT,
        estimates("variance_explained"),
        finite("l0"),
        counts("features dead dense only_here"),
        numbers("difference_kept"),
    ),
    "tables/sae_semantics": table(
        "sae checkpoint check",
        SAE,
        text("checkpoint", "pre", "post", "both"),
        text("check"),
        text("status", "pass", "fail", "not_run"),
        numbers("value null on_states"),
        text("note", nullable=True),
    ),
    "tables/shortlist": table("context_feature answer_feature", SCREENED),
    "tables/relationships": table(
        "relationship",
        counts("relationship"),
        PAIR,
        text("chosen_as"),
        estimates("raw adjusted gated pre post raw_alone gated_alone first_tokens"),
        numbers("g_star p p_holm p_gated code_correlation"),
        counts("fires"),
        flags("passes passes_gate replicated stands_alone"),
    ),
    "tables/coverage": table("part", text("part"), numbers("share")),
    "tables/shared_map_control": table("study", counts("study stable passed_discovery frozen replicated")),
    "rows/examples": table(
        "relationship sae checkpoint rank",
        counts("relationship rank"),
        SAE,
        CHECKPOINT,
        text("id"),
        finite("activation"),
    ),
    "tables/state_baselines": table("predictor", text("predictor role"), RETRIEVAL),
    "tables/baselines": table(
        "predictor",
        text("predictor role"),
        estimates("r2 gain"),
        numbers("correlation share_of_best"),
        counts("n"),
        flags("best_baseline"),
    ),
    "tables/behavior": table(
        "kind family",
        text("kind"),
        text("family", nullable=True),
        shares("pre post"),
        estimates("change"),
        counts("n"),
    ),
    "tables/behavior_robustness": table(
        "family", text("family"), finite("family_change"), estimates("change"), counts("n"), flags("decisive")
    ),
    "tables/behavior_by_topic": table(
        "topic", text("topic"), shares("pre post"), estimates("change"), counts("n")
    ),
    "tables/answer_counts": table(
        "checkpoint split",
        CHECKPOINT,
        SPLIT,
        counts("answers empty repeating cut_off judged missing_scores"),
        numbers("sink_tokens mean_length"),
    ),
    "tables/score_checks": table(
        "checkpoint measure",
        text("checkpoint", "pre", "post", "both"),
        text("measure"),
        estimates("value"),
        counts("n"),
    ),
    "tables/intervention": table(
        "condition", CONDITION, shares("score"), estimates("change beyond_controls"), counts("n")
    ),
    "tables/intervention_features": table(
        "condition relationship",
        text("condition"),
        counts("relationship"),
        numbers("context_reached answer_reached"),
        estimates("answer_read"),
    ),
    "tables/context_response": table(
        "arm outcome", text("arm outcome"), estimates("post_minus_pre"), counts("n")
    ),
    "tables/ordinary_tasks": table(
        "check",
        text("check"),
        numbers("unedited edited damage margin"),
        text("status", "pass", "fail", "not_run"),
    ),
}

# Every row of a preview says so, since a table may travel without its run.
PREVIEW = "exploratory; from the stored files, before any check by recapture"
STANDING = text("standing", PREVIEW)
CHECKS = table(
    "check subject what",
    text("check", "provenance", "revision", "completeness", "row_identity", "layout", "compatibility"),
    text("subject what"),
    text("status", "pass", "fail", "could_not_check"),
    text("detail"),
)
METHOD_1 |= {
    "tables/import_checks": CHECKS,
    "tables/recapture_checks": CHECKS,
    "pilot/answers": METHOD_1["answers"],
    "pilot/judgments": METHOD_1["judgments"],
    "pilot/behavior": METHOD_1["tables/behavior"],
    "preview/published": table(
        "figure", text("figure"), finite("published"), numbers("imported difference"), STANDING
    ),
    "preview/screen": table(
        "context_feature answer_feature", PAIR, finite("score context_sd answer_sd"), STANDING
    ),
    **{
        f"preview/{name}": METHOD_1[f"tables/{name}"].add_columns(STANDING)
        for name in ("map_fit", "terms", "weights_text", "sae_reconstruction")
    },
}

# What method 2 widened or added.
HYBRID = text("reader writer", "pre", "post")
NAMES = text("context_name answer_name", nullable=True)
SEARCHED = flags("aimed in_reader") | numbers("writer reader evidence")
SWAP_EVIDENCE = finite("activation_pre activation_post") | numbers("writer_pre writer_post")
WIDENED = {
    "tables/answer_counts": counts("unfinished"),
    "frozen/candidates": SEARCHED,
    "tables/shortlist": SEARCHED,
    "frozen/test_rows": SWAP_EVIDENCE,
    "rows/relationships": SWAP_EVIDENCE,
    "tables/relationships": estimates("writer reader writer_under_pre writer_under_post")
    | text("site", "writer", "reader", "both", "unclear", nullable=True)
    | NAMES
    | shares("share_pre share_post elsewhere_pre elsewhere_post")
    | text("sentence"),
}
SAME_AS = {
    "rows/sensitivity": "rows/intervention",
    "rows/restore": "rows/intervention",
    "rows/restore_fixed_text": "rows/fixed_text",
    "tables/restore": "tables/intervention",
    "tables/restore_tasks": "tables/ordinary_tasks",
}
METHOD_2 = METHOD_1 | {
    **{name: METHOD_1[name].add_columns(columns) for name, columns in WIDENED.items()},
    **{name: METHOD_1[other] for name, other in SAME_AS.items()},
    "answers/swapped": table(
        "id reader writer draw",
        text("id"),
        HYBRID,
        counts("draw length"),
        text("text tokens"),
        flags("cut_off empty repeating"),
        shares("score"),
        text("raw", nullable=True),
    ),
    "frozen/restore": table("control place", counts("control place context_feature")),
    "tables/hybrid_gate": table(
        "reader writer check", HYBRID, text("check"), numbers("value limit"), text("status", "pass", "fail")
    ),
    "tables/pressure_features": table("context_feature", counts("context_feature"), estimates("contrast")),
    "tables/names": table(
        "sae feature", SAE, counts("feature"), text("name terms", nullable=True), shares("auc")
    ),
    "rows/feature_examples": table(
        "sae feature rank",
        SAE,
        counts("feature rank"),
        text("id"),
        CHECKPOINT,
        finite("activation"),
    ),
    "tables/account": table("context_feature answer_feature", counts("place"), PAIR, finite("slope"), NAMES),
    "tables/account_curve": table(
        "predictor size", text("predictor"), counts("size"), estimates("r2 share_of_direct")
    ),
    "tables/swap_states": table("term", TERM),
    "tables/swap_behavior": table("effect", text("effect"), estimates("value share"), counts("n")),
    "tables/reversal": table(
        "claim edit",
        text("claim edit"),
        text("role", "edit", "ceiling"),
        estimates("change gap share"),
        numbers("least most"),
        counts("n unscored"),
    ),
    "tables/context_arm": table(
        "relationship", counts("relationship"), estimates("response"), flags("withstands")
    ),
}


def schema_of(name: str, method: int) -> pa.DataFrameSchema:
    """By folder and stem, or by folder alone: `answers/swapped-heldout.parquet` has `answers/swapped`."""
    schemas = METHOD_2 if method == 2 else METHOD_1
    path = PurePosixPath(name)
    folder = path.parts[0]
    return schemas.get(f"{folder}/{path.stem.partition('-')[0]}") or schemas[folder]
