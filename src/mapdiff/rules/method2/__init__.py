"""The rules of method 2: those of method 1, with the swap, the account, sensitivity gates and Restore."""
