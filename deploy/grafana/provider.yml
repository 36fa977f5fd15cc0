apiVersion: 1
providers:
  - name: qmm
    options:
      path: /etc/grafana/dashboards
