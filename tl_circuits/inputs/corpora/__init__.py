"""Users' files into tokens. docs/corpora.md lists what is read.

`datasets` gives a folder's splits. Rows are parsed by json, ijson, csv and pyarrow, since its own builders guess each
column's type, and hold a whole JSON array or row group in memory.
"""
