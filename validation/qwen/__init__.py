"""The Qwen study without its weights: its sizes and costs, and a check of a GPU on random ones."""
