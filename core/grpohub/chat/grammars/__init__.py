"""Structured output: from a request's `ReplyFormat` to a grammar in the model's own format.

`compiler.py` writes the whole reply, and `calls.py` its tool calls, in the syntax that
`call_syntax.py` finds by probing. `json_values.py` writes a value with a JSON schema, `strings.py`
a string that is not JSON, and `lark.py` is the notation that llguidance reads.
"""
