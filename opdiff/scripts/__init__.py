"""The text of scripts that show a finding without opdiff."""
