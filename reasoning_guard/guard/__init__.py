"""What clients share: the policy in force, the facts of each target, and what traffic has taught."""
