"""Adapters for self-contained copies of the trainer from before the harness. They run only within a bundle."""
