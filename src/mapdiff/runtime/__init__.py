"""Devices and downloads."""
