# `serve run deploy/ray/serve.yaml` on one machine, or `serve deploy` on a cluster.
http_options:
  host: 127.0.0.1 # to serve other machines, change this and GEMMSERVE_HOST to 0.0.0.0
  port: 8000

applications:
  - name: gemmserve
    import_path: gemmserve.service.ray_serve:app
    runtime_env:
      env_vars: # any setting of `gemmserve serve`
        GEMMSERVE_HOST: 127.0.0.1
        GEMMSERVE_STORE: s3://gemmserve
    deployments:
      - name: Gemmserve
        num_replicas: 2
        ray_actor_options:
          num_cpus: 1 # a replica computes on this many threads; add num_gpus: 1 for a GPU
