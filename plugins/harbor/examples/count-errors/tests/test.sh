#!/bin/bash
if diff --ignore-all-space /tests/expected.txt /app/errors.txt; then
  echo 1 > /logs/verifier/reward.txt
else
  echo 0 > /logs/verifier/reward.txt
fi
