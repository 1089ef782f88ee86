"""The five arms that answer each prompt, all with the same random numbers.

    arm              reader          writer
    pre              pre             pre
    twin             pre, steered    pre, steered
    hybrid           post            pre
    steered_hybrid   post            pre, with constants matched under post's reader
    post             post            post

The reader is blocks 0 to L on the prompt, and alone decides the context state. The writer is the rest.

`twin` fits the constants, `parts` splits any change among the arms, `swap` scores and tabulates their
answers, and `gate` decides whether the hybrids can be trusted.
"""
