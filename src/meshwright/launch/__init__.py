"""Starting and restarting ranks."""
