"""A reader for each file type. Each cuts a file into chunks, and decodes a chunk into rows."""
