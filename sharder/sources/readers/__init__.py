"""Read each file type. A reader splits a file into chunks, and decodes a chunk into rows."""
