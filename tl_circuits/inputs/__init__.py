"""Private: prompts, chats, ids and corpora, as batches of tokens."""
