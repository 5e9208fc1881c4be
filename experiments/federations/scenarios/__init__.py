"""Acceptance suite for the default `Monitor`: seeded PyTorch federations with the allowed verdicts of each client."""
