"""The arms that answer each prompt: pre, post, and the two hybrids that swap their halves.

`hybrids` defines the reader's and the writer's effects, `swap` scores and tabulates them, and `gate` decides
whether the hybrids' answers can be trusted.
"""
