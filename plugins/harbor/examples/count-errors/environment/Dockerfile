FROM ubuntu:24.04
WORKDIR /app
RUN for n in $(seq 300); do echo "GET /item/$n $((200 + n * n % 7 * 100))"; done > server.log
