"""Findings and reports, made from Arrow tables alone."""
