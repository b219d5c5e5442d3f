"""How large a dataset may be. Past a limit it is refused, and not read any further."""

MAX_LINE_CHARS = 10_000_000
"""For a line of text, and for a cell."""
MAX_ROWS = 20_000_000
"""For the rows of a Parquet file, and the lines of a compressed one."""
MAX_EXPANDED_BYTES = 500_000_000
"""For a compressed file, once it is decompressed."""
MAX_WORKBOOK_BYTES = 200_000_000
"""For the XML inside an .xlsx file, which is slow to parse."""
MAX_JSON_BYTES = 2_000_000_000
"""For a JSON document, which is parsed in one piece."""
BATCH_BYTES = 16_000_000
"""About so much of a table is in memory at once, while it is read."""
MAX_DEPTH = 100
"""For lists and objects inside a row."""
