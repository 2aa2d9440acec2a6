"""What is found out about a finding: its smallest input, a remedy and a script."""
