"""Every formulation that exists only for speed, and the `ExecutionPlan` that selects among them."""
