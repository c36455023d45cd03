"""Run folders: making them, finding them again, and what is recorded in them."""
