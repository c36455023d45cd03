"""The Hugging Face Hub: logging in, pushing in the background, and downloading."""
