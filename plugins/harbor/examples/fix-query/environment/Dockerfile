FROM python:3-slim
WORKDIR /app
COPY *.sql ./
