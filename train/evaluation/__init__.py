"""Score a model: its loss, and CORE's tasks."""
