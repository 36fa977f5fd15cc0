{{- /* The container of qmm-server, on its own or as the sidecar of vLLM. */ -}}
{{- define "qmm.server" -}}
- name: qmm
  {{- if (.Values.vllm).enabled }}
  restartPolicy: Always
  {{- end }}
  image: {{ include "qmm.image" . | quote }}
  imagePullPolicy: {{ .Values.image.pullPolicy }}
  command: [qmm-server]
  args:
    {{- include "qmm.args" . | nindent 4 }}
  ports:
    {{- if not (.Values.vllm).enabled }}
    - {name: grpc, containerPort: 50051}
    {{- end }}
    - {name: health, containerPort: 50052}
    - {name: metrics, containerPort: 9090}
  resources:
    {{- include "qmm.resources" . | nindent 4 }}
  securityContext:
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities:
      drop: [ALL]
  # On a port of their own, since the kubelet cannot speak TLS.
  startupProbe:
    grpc: {port: 50052}
    timeoutSeconds: 3
    periodSeconds: 2
    failureThreshold: {{ div (add .Values.weights.loadSeconds 1) 2 }}
  readinessProbe:
    grpc: {port: 50052}
    timeoutSeconds: 3
    periodSeconds: 3
    failureThreshold: 2
  livenessProbe:
    grpc: {port: 50052, service: liveness}
    timeoutSeconds: 5
  volumeMounts:
    {{- if (.Values.vllm).enabled }}
    - {name: socket, mountPath: /run/qmm}
    {{- end }}
    {{- if ne .Values.backend "cpu" }}
    # HIP compiles its copy kernels here, and CUDA keeps what it compiles for GPUs after Hopper.
    - {name: tmp, mountPath: /tmp}
    {{- end }}
    {{- if .Values.weights.volume }}
    - {name: weights, mountPath: /weights, readOnly: true}
    {{- end }}
    {{- range $name := list "tls" "tokens" }}
    {{- if (get $.Values $name).secretName }}
    - {name: {{ $name }}, mountPath: /etc/qmm/{{ $name }}, readOnly: true}
    {{- end }}
    {{- end }}
{{- end }}

{{- define "qmm.image" -}}
{{- $target := eq .Values.backend "hip" | ternary "rocm" .Values.backend -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default (printf "%s-%s" .Chart.AppVersion $target) }}
{{- end }}

{{- define "qmm.resources" -}}
{{- $gpu := get (dict "cuda" "nvidia.com/gpu" "hip" "amd.com/gpu") .Values.backend -}}
{{- if and $gpu (.Values.vllm).enabled -}}
{{- include "qmm.withClaim" .Values.resources -}}
{{- else if $gpu -}}
{{- include "qmm.withGpu" (list .Values.resources (.Values.gpuResource | default $gpu)) -}}
{{- else if and .Values.gpuResource (not (.Values.vllm).enabled) -}}
{{- fail "gpuResource needs a backend of cuda or hip" -}}
{{- else -}}
{{- toYaml .Values.resources -}}
{{- end -}}
{{- end }}

{{- define "qmm.args" -}}
- --backend={{ .Values.backend }}
{{- if (.Values.vllm).enabled }}
- --listen=unix:/run/qmm/qmm.sock
- --allow_shared_memory
- --shutdown_grace=0s
- {{ printf "--weights_include=%s" .Values.vllm.include | quote }}
{{- else }}
- --listen=0.0.0.0:50051
- --max_connection_age={{ .Values.maxConnectionAgeSeconds }}s
- --shutdown_grace={{ .Values.shutdown.graceSeconds }}s
{{- end }}
- --health_listen=0.0.0.0:50052
- --metrics_listen=0.0.0.0:9090
- --log_format=json
- --drain_timeout={{ .Values.shutdown.drainSeconds }}s
{{- with .Values.weights }}
{{- if .volume }}
- {{ printf "--weights=/weights/%s" .path | quote }}
{{- with .format }}
- {{ printf "--weights_format=%s" . | quote }}
{{- end }}
{{- else if or .path .format }}
{{- fail "weights.path and weights.format need weights.volume" }}
{{- end }}
{{- end }}
{{- if .Values.tls.secretName }}
- --tls_cert=/etc/qmm/tls/tls.crt
- --tls_key=/etc/qmm/tls/tls.key
{{- if .Values.tls.mutual }}
- --tls_client_ca=/etc/qmm/tls/ca.crt
{{- end }}
{{- else if .Values.tls.mutual }}
{{- fail "tls.mutual needs tls.secretName" }}
{{- end }}
{{- if .Values.tokens.secretName }}
- --token_file=/etc/qmm/tokens/tokens
- --write_token_file=/etc/qmm/tokens/write-tokens
{{- end }}
{{- range .Values.extraArgs }}
- {{ quote . }}
{{- end }}
{{- end }}
