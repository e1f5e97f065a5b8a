"""What the user asks for: settings, site profiles, jobs and GPUs."""
