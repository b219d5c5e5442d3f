#!/bin/bash
awk '$NF >= 500' /app/server.log | wc -l > /app/errors.txt
