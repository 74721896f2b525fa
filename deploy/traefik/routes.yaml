http:
  routers:
    gemmserve:
      entryPoints: [web]
      rule: PathPrefix(`/`)
      middlewares: [retry]
      service: gemmserve

  middlewares:
    retry: # on another replica, when a connection is refused
      retry:
        attempts: 3

  services:
    gemmserve:
      loadBalancer:
        strategy: p2c # the less busy of two, since requests differ greatly in cost
        serversTransport: gemmserve
        healthCheck:
          path: /health/ready
          interval: 1s
          timeout: 3s
        servers:
          - url: http://replica-1:8000
          - url: http://replica-2:8000
          - url: http://replica-3:8000

  serversTransports:
    gemmserve:
      forwardingTimeouts:
        dialTimeout: 1s
        idleConnTimeout: 3s # shorter than the server's, so no request meets a closing connection
