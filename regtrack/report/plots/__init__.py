"""Rendering plots with Matplotlib."""
