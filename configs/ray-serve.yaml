# Forerun on a Ray cluster: `serve run configs/ray-serve.yaml` on the head node. docs/router.md#several-machines has the steps.
# Ray's own ports let anyone who reaches them run code. Keep the nodes on a private network, and expose only this port.
proxy_location: HeadOnly
http_options:
  host: 0.0.0.0
  port: 8080

applications:
  - name: forerun
    route_prefix: /
    import_path: server.cluster.application:build
    args:
      # A `forerun serve` command line. Each path must exist on every node. Give --host as above too: it decides
      # which host names a server with no key answers to.
      flags: >-
        --host 0.0.0.0
        --model /srv/forerun/model.gguf
        --api-key-file /srv/forerun/keys.txt
        --cache-dir /srv/forerun/cache
    deployments:
      - name: replica
        num_replicas: 2
        # A replica uses all of its machine's cores and GPUs. To run several on one machine, remove this line,
        # and give each its share: --threads above, and num_cpus or num_gpus below.
        max_replicas_per_node: 1
        ray_actor_options:
          num_cpus: 1
          # num_gpus: 1
