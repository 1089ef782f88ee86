"""The method, a file or a folder for each step. A step keeps its mathematics, stages and tables together.

`pipeline` lists the stages in the order in which they run. To read the method as docs/method.md tells it:

    capture      both checkpoints' answers and states
    instrument   whether the scores can be trusted
    behavior     whether the behavior changed
    maps/        the two linear maps, their nulls, and the five terms of the change
    features/    the two SAEs and their fitness
    arms/        the twin and the hybrids, which split a change into steering, reading and writing
    search/      the screen, the shortlist, and the relationships to freeze
    test/        the held-out test of those relationships, and its negative control
    names        what the features mean
    predict/     the account of the change, against its baselines
    patch/       edits to the running model
    readouts     what is fitted or matched once the candidates are known
    power        what the held-out rows could detect
    claims       the gates and the verdicts

The steps share `splits`, `outcomes`, `columns` and `frozen`. `preparation/` holds the optional stages that
come before the method.
"""
