#!/bin/bash
sed -i 's/count(\*)/count(orders.id)/; s/JOIN/LEFT JOIN/' /app/query.sql
