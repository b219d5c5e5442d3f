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
"""For a JSON object that holds the rows, which is parsed in one piece."""
BATCH_BYTES = 16_000_000
"""About so much of a table is in memory at once. The rows of a larger one go to the disk."""
RECORD_BATCH_BYTES = 200_000
"""About so much is read from the disk to get one row."""
MAX_CACHE_BYTES = 20_000_000_000
"""For the kept rows of earlier runs. Past it, the least recently used are deleted."""
MAX_DEPTH = 100
"""For lists and objects inside a row."""
