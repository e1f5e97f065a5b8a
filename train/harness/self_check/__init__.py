"""Check an edited trainer on a CPU, at a small size, before it is trusted with a result."""
