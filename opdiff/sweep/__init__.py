"""The driver: plan, dispatch, merge, report."""
