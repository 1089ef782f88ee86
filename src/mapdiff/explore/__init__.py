"""Exploring a finetune with no plan or seal: from two checkpoints to named findings."""
