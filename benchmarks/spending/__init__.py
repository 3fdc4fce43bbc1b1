"""A seeded simulation of tenants under budgets, against a mock that keeps its own bill."""
