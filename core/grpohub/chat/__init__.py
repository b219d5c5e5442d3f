"""Messages to tokens and back.

A message becomes tokens in three steps:

1. `token_history.py` passes a turn's new messages to the episode's transcript.
2. `template_chat.py` has the chat template render them, and keeps earlier replies' sampled ids.
   With the setting chat.renderer, `renderer.py` does that in its place.
3. `codec.py` encodes the new text, in which nothing from outside can become a control token.

`images.py` carries pictures through those steps.
`template.py` and `tool_probes.py` learn a template's ways by rendering examples.
`grammars/` holds a reply to a schema.
`families/` has the little that must be written for a model family.
"""
