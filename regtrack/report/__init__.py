"""Rendering results as plots, HTML, Markdown, CSV and terminal tables. It computes no statistic."""
