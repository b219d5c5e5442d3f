"""`gh.Sandbox`, which runs untrusted Python in a bubblewrap jail. Start at `jail.py`."""
