"""What a finetune changed in how a model turns a context into an answer."""
