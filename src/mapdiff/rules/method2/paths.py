"""The artifacts that method 2 adds to those of method 1, by their paths in a run."""

TEST = "frozen/test.json"
SWAPPED = "answers/swapped-{}.parquet"  # for a part
HYBRID_GATE = "tables/hybrid_gate.csv"
SENSITIVITY_ANSWERS = "rows/sensitivity.parquet"
RESTORED_ANSWERS = "rows/restore.parquet"
RESTORE_FIXED_TEXT = "rows/restore_fixed_text.csv"
RESTORE = "tables/restore.csv"
RESTORE_TASKS = "tables/restore_tasks.csv"
SWAP_BEHAVIOR = "tables/swap_behavior.csv"
REVERSAL = "tables/reversal.csv"
NAMES, FEATURE_EXAMPLES = "tables/names.csv", "rows/feature_examples.parquet"
