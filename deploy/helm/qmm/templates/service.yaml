# Headless, so that its name resolves to every ready replica and clients balance each call.
apiVersion: v1
kind: Service
metadata:
  {{- include "qmm.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "qmm.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, appProtocol: grpc}
    - {name: metrics, port: 9090}
