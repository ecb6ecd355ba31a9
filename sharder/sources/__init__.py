"""From what the user names to pinned files, and from those files to chunks of documents."""
