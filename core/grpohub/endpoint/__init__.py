"""The server that agents call. `server.py` knows no wire format, and each wire API is one file."""
