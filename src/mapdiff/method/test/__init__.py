"""The relationship test: slopes of an answer feature's change on a context feature's activation.

    raw        the change in the preactivation: the answers changed
    writer     the same with the reader held fixed: the map changed
    adjusted   the same less what moved contexts explain; it stands in for `writer` where there are no hybrids
    gated      the change in the code: the feature's firing changed

`slopes` has the estimator, `adjusted` and `writer` the two forms of the test, and `heldout` its stage and its
claim. `diagnostics` adds figures that decide nothing, and `control` repeats it all where no map changed.

Each form's `measure` reduces states to a few numbers a row, and its `assess` tests those, so a verdict can be
recomputed without the states. Slopes are in the two features' standard deviations on the discovery rows.
"""
