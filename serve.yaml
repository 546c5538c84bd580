# `serve run serve.yaml` deploys on a Ray cluster what `evalray serve` starts on one machine.
# Keys and the Redis password come from the nodes' environment, never from here: Ray logs `args`.
# See docs/guides/serving.md.
http_options:
  # Without a host, Ray listens on every address. Any but a loopback one needs EVALRAY_API_KEY.
  host: 127.0.0.1
  port: 8000
applications:
  - name: evalray
    import_path: evalray.serve:build
    route_prefix: /
    # The flags of `evalray serve`, except --host, --port and --address.
    args:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      protect: example:news
      # Keeps takedown requests, and brings them to every replica.
      # blocklist: redis://redis:6379/0
      method: ["memfree:n=12", "scrub:max_words=11", "rcad:alpha=3"]
      # N, or MIN:MAX to follow the load. Keep the quotes: YAML reads 1:4 as 64.
      workers: "1"
