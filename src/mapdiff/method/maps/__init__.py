"""The linear maps from context states to answer states.

`fit` has each checkpoint's map, `shared` the one map that would serve both if only the contexts had moved,
`nulls` the size of the maps' difference beside chance, and `terms` the parts of the change in answer states.
"""
