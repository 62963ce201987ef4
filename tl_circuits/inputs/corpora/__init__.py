"""Users' files into tokens. docs/corpora.md lists what is read."""
