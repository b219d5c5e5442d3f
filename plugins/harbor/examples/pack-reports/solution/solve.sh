#!/bin/bash
mkdir -p /output
cd "$REPORTS" && tar -czf /output/2024.tar.gz 2024-*.txt
