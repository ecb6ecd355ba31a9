"""Turn the user's source arguments into a fixed list of files, and read those files as chunks of documents."""
