"""The relationship test: slopes of an answer feature's change on a context feature's activation.

    raw            the change in the preactivation: the answers changed
    gated          the change in the code: the feature's firing changed
    writing        post − steered_hybrid: the map from a fixed context changed, by more than a constant
    beyond_hybrid  post − hybrid: so that a poor twin cannot make a finding

Without hybrids, `adjusted` and `beyond_twin` take the place of the last two. They show only that the best
linear maps differ.

`slopes` has the estimator and the rule, `writing` and `adjusted` the two forms of the test, and `heldout` its
stage and its claim. `diagnostics` adds figures that decide nothing, and `control` repeats it all where no map
changed.

States are reduced to a few numbers a row, and those are tested, so a verdict can be recomputed without the
states. Slopes are in the two features' standard deviations on the discovery rows.
"""
