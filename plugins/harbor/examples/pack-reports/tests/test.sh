#!/bin/bash
names=0
contents=0
[[ $(tar -tzf /output/2024.tar.gz | sort | xargs) == '2024-q1.txt 2024-q2.txt' ]] && names=1
[[ $(tar -xzOf /output/2024.tar.gz | sort | xargs) == '2024 Q1 2024 Q2' ]] && contents=1
echo "{\"reward\": $((names * contents)), \"names\": $names}" > /logs/verifier/reward.json
