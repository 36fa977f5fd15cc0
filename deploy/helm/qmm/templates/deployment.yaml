apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "qmm.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  {{- if or (ne .Values.backend "cpu") (.Values.vllm).enabled }}
  # A new replica may have no GPU to start on until an old one has left.
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 1
  {{- end }}
  # The usual ten minutes, on top of the time that the weights may take.
  progressDeadlineSeconds: {{ add .Values.weights.loadSeconds 600 }}
  selector:
    matchLabels:
      {{- include "qmm.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "qmm.selector" . | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      terminationGracePeriodSeconds: {{ add .Values.shutdown.graceSeconds .Values.shutdown.drainSeconds 5 }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      securityContext:
        runAsNonRoot: true
        {{- if (.Values.vllm).enabled }}
        # The user of vLLM's image. The socket and MPS both need the server to have the same one.
        runAsUser: 2000
        runAsGroup: 0
        {{- end }}
        supplementalGroups: {{ toJson .Values.supplementalGroups }}
        seccompProfile:
          type: RuntimeDefault
      {{- if (.Values.vllm).enabled }}
      {{- if eq .Values.backend "cuda" }}
      # CUDA's IPC needs two process IDs that differ, which separate namespaces do not ensure.
      shareProcessNamespace: true
      resourceClaims:
        - {name: gpu, resourceClaimTemplateName: {{ include "qmm.name" . | quote }}}
      {{- end }}
      initContainers:
        {{- include "qmm.server" . | nindent 8 }}
      containers:
        {{- include "qmm.vllm" . | nindent 8 }}
      {{- else }}
      containers:
        {{- include "qmm.server" . | nindent 8 }}
      {{- end }}
      volumes:
        {{- if (.Values.vllm).enabled }}
        - {name: socket, emptyDir: {}}
        {{- end }}
        {{- if ne .Values.backend "cpu" }}
        - {name: tmp, emptyDir: {}}
        {{- end }}
        {{- with .Values.weights.volume }}
        - name: weights
          {{- toYaml . | nindent 10 }}
        {{- end }}
        {{- range $name := list "tls" "tokens" }}
        {{- with (get $.Values $name).secretName }}
        - name: {{ $name }}
          secret:
            secretName: {{ quote . }}
        {{- end }}
        {{- end }}
