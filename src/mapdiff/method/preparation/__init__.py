"""Optional stages that come before the method. They can stop a run early, and decide no claim.

`smoke` runs the study in miniature, `pilot` looks for any change in behavior, `stored` imports states that
were captured elsewhere, and `preview` takes a first look at those.
"""
