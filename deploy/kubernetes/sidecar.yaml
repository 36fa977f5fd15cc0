# qmm beside one application, on a Unix socket that only this pod can reach. It is ready before the
# application starts and stops after it. Needs Kubernetes 1.29.
apiVersion: v1
kind: Pod
metadata:
  name: qmm-sidecar
spec:
  restartPolicy: Never
  securityContext:
    runAsNonRoot: true
    runAsUser: 65532
    seccompProfile:
      type: RuntimeDefault
  initContainers:
    - name: qmm
      restartPolicy: Always
      image: qmm:0.1.0-cuda
      args: ["--listen=unix:/run/qmm/qmm.sock", --shutdown_grace=0s]
      resources:
        requests:
          memory: 12Gi
        limits:
          nvidia.com/gpu: 1
      startupProbe:
        exec:
          command: [qmm-healthcheck]
        periodSeconds: 1
        failureThreshold: 300
      # A Unix socket has no timeout, so a request half written to a frozen server waits for its end.
      livenessProbe:
        exec:
          command: [qmm-healthcheck]
        timeoutSeconds: 5
      securityContext: &unprivileged
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
      volumeMounts: &socket
        - {name: socket, mountPath: /run/qmm}
  containers:
    - name: application
      image: qmm:0.1.0-cuda
      command: [qmm-loadgen, "--server=unix:/run/qmm/qmm.sock", --duration=10s]
      env:
        - {name: NVIDIA_VISIBLE_DEVICES, value: void}
      securityContext: *unprivileged
      volumeMounts: *socket
  volumes:
    - name: socket
      emptyDir: {}
