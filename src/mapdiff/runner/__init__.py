"""Running and resuming a study's stages, in this process or on Ray."""
