"""Pictures in a vision-language model.

1. `processor.py` runs the model's own processor, which says what tokens stand for a picture.
2. `encoder.py` runs the frozen tower once for each picture, and keeps the result.
3. `inputs.py` puts that result into a forward pass of the language model.

The encoder learns a family's ways by watching the model's own forward pass.
"""
