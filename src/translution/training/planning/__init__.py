"""What a run is to be: each family's rule, the pace of this machine, the budget, and the rate at each step."""
