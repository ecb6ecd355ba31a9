"""Read each file type. A reader cuts a file into chunks, and decodes a chunk into rows."""
