services:
  prometheus:
    extends: { file: common.yaml, service: hardened }
    profiles: [monitoring]
    image: docker.io/prom/prometheus:v3.5.0
    volumes: ["../prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    tmpfs: ["/tmp:mode=1777"]
    ports: ["127.0.0.1:9090:9090"]
    environment:
      GEMMSERVE_API_KEY:
    entrypoint: # Prometheus takes a key from a file, and not from a variable
      - sh
      - -c
      - >-
        printf %s "$${GEMMSERVE_API_KEY:-none}" > /tmp/gemmserve-key &&
        exec prometheus "$$@"
      - prometheus
    command: [--config.file=/etc/prometheus/prometheus.yml, --storage.tsdb.path=/prometheus]

  grafana:
    extends: { file: common.yaml, service: hardened }
    profiles: [monitoring]
    image: docker.io/grafana/grafana:12.1.0
    volumes: ["../grafana:/etc/grafana/provisioning:ro", "grafana:/var/lib/grafana"]
    tmpfs: [/tmp]
    ports: ["127.0.0.1:3000:3000"]
    depends_on: [prometheus]
    environment:
      # Anyone on this machine may look. There is no account, and so no default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/gemmserve.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"

volumes:
  prometheus:
  grafana:
