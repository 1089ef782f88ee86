"""Predicting each prompt's change, in its answer state and in its score.

`account` fits a sparse model of the change through the SAEs' features, `predictors` turns it and its
baselines into linear readouts, and `heldout` compares them all on the held-out rows.
"""
