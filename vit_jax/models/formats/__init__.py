"""Other libraries' files. Each family registers its own readers and writers with these."""
