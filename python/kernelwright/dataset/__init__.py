"""Workers that run tasks for datasets and the corpus."""
