FROM debian:bookworm-slim
ARG FIRST=2023
ENV REPORTS=/data/reports
WORKDIR $REPORTS
RUN for year in $FIRST 2024 2025; do \
      for quarter in 1 2; do echo "$year Q$quarter" > "$year-q$quarter.txt"; done; \
    done
