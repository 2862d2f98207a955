apiVersion: 1
providers:
  - name: Paradraft
    type: file
    options:
      path: /etc/grafana/provisioning/dashboards
