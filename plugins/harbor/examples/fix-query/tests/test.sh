#!/bin/bash
if python -I - <<'END'; then
import sqlite3

database = sqlite3.connect(":memory:")
database.executescript("""
    CREATE TABLE customers (id INTEGER PRIMARY KEY, name TEXT);
    CREATE TABLE orders (id INTEGER PRIMARY KEY, customer INTEGER);
    INSERT INTO customers VALUES (1, 'Zoe'), (2, 'Ada'), (3, 'Max');
    INSERT INTO orders VALUES (1, 1), (2, 1), (3, 3);
    PRAGMA query_only = ON;
""")
rows = database.execute(open("/app/query.sql").read()).fetchall()
assert rows == [("Ada", 0), ("Max", 1), ("Zoe", 2)], rows
END
  echo 1 > /logs/verifier/reward.txt
else
  echo 0 > /logs/verifier/reward.txt
fi
