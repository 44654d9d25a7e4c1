"""From the user's files to batches: find, read, tokenise, cache and pack."""
