"""What differs between model families and cannot be learned by probing their chat templates.

Most new families need nothing here. Otherwise:

- For a new way to write tool calls, add a function to `DIALECTS` in `dialects.py`.
- For a token that ends a turn with calls, add it to `CALL_ENDS` in the same file.
- For new tags around thinking, add a `ThinkingFormat` to `_FORMATS_BY_TOKEN` in `thinking.py`.

To test a family, add its template to tests/templates.py and a tiny model to tests/families.py.
"""
