global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: gemmserve
    authorization:
      credentials_file: /tmp/gemmserve-key # written by ../compose/monitoring.yaml
    dns_sd_configs:
      - { names: [gemmserve-all.], type: A, port: 8000, refresh_interval: 5s }
