"""Write a run's model, its code or its tokens for use elsewhere."""
