"""Scripts that show a finding without opdiff."""
