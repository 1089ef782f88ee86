"""Simulations and planted controls that measure the method's error rates and power: `make validate`."""
