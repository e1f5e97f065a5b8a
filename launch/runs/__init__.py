"""Run folders: making one, finding one, telling how it stands and why, and following its log."""
