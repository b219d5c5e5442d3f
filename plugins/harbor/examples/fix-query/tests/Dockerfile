FROM python:3-slim
COPY . /tests/
