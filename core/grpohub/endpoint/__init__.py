"""The server that agents call, and a translation to and from `Message` for each wire API."""
