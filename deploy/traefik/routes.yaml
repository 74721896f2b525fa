http:
  routers:
    gemmserve:
      entryPoints: [web]
      rule: PathPrefix(`/`)
      middlewares: [retry]
      service: gemmserve
    grpc: # on the same port. The longer rule is tried first
      entryPoints: [web]
      rule: HeaderRegexp(`Content-Type`, `^application/grpc`)
      middlewares: [retry]
      service: grpc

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
    grpc:
      loadBalancer:
        strategy: p2c
        serversTransport: gemmserve
        healthCheck:
          mode: grpc
          interval: 1s
          timeout: 3s
        servers:
          - url: h2c://replica-1:50051
          - url: h2c://replica-2:50051
          - url: h2c://replica-3:50051

  serversTransports:
    gemmserve:
      forwardingTimeouts:
        dialTimeout: 1s
        idleConnTimeout: 3s # shorter than the server's, so no request meets a closing connection
