"""Private: corpora and the trainer."""
