{{/* What every pod's spec has. Takes the root context, the component and its values. */}}
{{- define "paradraft.pod" -}}
{{- $ := first . }}
{{- $component := index . 1 }}
{{- $own := last . -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- /* The pause before SIGTERM, the drain, and time to exit. */}}
terminationGracePeriodSeconds: {{ add (include "paradraft.pauseSeconds" $) $.Values.drainSeconds 10 }}
imagePullSecrets: {{ toJson $.Values.image.pullSecrets }}
nodeSelector: {{ toJson $own.nodeSelector }}
{{- if include "paradraft.learnsOnOneNode" $ }}
affinity: {{- include "paradraft.besideTheVolume" (list $ $component) | nindent 2 }}
tolerations: {{ concat $own.tolerations $.Values.workers.tolerations | uniq | toJson }}
{{- else }}
tolerations: {{ toJson $own.tolerations }}
{{- end }}
volumes:
  - {name: home, emptyDir: {}}
  - {name: tmp, emptyDir: {}}
  - {name: shared-mem, emptyDir: {medium: Memory, sizeLimit: {{ $.Values.workers.sharedMemory }}}}
  - name: models
    {{- with $.Values.modelCacheClaim }}
    persistentVolumeClaim: {claimName: {{ quote . }}}
    {{- else }}
    emptyDir: {}
    {{- end }}
  {{- if include "paradraft.learns" $ }}
  - {name: learning, persistentVolumeClaim: {claimName: {{ include "paradraft.learningClaim" $ | quote }}}}
  {{- end }}
  {{- with $.Values.workerTlsSecret }}
  - {name: tls, secret: {secretName: {{ quote . }}, defaultMode: 288}} {{- /* 0440 */}}
  {{- end }}
  {{- if eq $.Values.layout "kuberay" }}
  - {name: ray-bootstrap, configMap: {name: {{ include "paradraft.name" $ }}-ray}}
  {{- end }}
{{- end }}

{{/* What every container has. It ends in the list of variables, so that more can follow. */}}
{{- define "paradraft.container" -}}
image: {{ printf "%s:%s" .Values.image.repository .Values.image.tag | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
volumeMounts:
  - {name: home, mountPath: /home/paradraft}
  - {name: tmp, mountPath: /tmp}
  - {name: shared-mem, mountPath: /dev/shm}
  - {name: models, mountPath: /models}
  {{- if include "paradraft.learns" . }}
  - {name: learning, mountPath: /learning}
  {{- end }}
  {{- if .Values.workerTlsSecret }}
  - {name: tls, mountPath: /etc/paradraft/tls, readOnly: true}
  {{- end }}
  {{- if eq .Values.layout "kuberay" }}
  - name: ray-bootstrap
    mountPath: /home/paradraft/ray_bootstrap_config.yaml
    subPath: ray_bootstrap_config.yaml
  {{- end }}
env:
  - {name: PARADRAFT_LOG_FORMAT, value: {{ .Values.logFormat }}}
  - {{ include "paradraft.secretVariable" (list . "PARADRAFT_WORKER_TOKEN" "worker-token") }}
  {{- if .Values.workerTlsSecret }}
  - {name: PARADRAFT_WORKER_TLS, value: /etc/paradraft/tls}
  {{- end }}
  {{- range .Values.env }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{- define "paradraft.secretVariable" -}}
{{- $source := dict "name" (include "paradraft.secretName" (first .)) "key" (last .) -}}
{{- dict "name" (index . 1) "valueFrom" (dict "secretKeyRef" $source) | toJson -}}
{{- end }}

{{/* The CUDA image would otherwise see every GPU of its node. */}}
{{- define "paradraft.noGpus" -}}
{name: NVIDIA_VISIBLE_DEVICES, value: void}
{{- end }}

{{/* For load balancers to stop sending to a gateway before it refuses new requests. */}}
{{- define "paradraft.pauseSeconds" }}10{{ end }}

{{/* The gateway's container, but for its arguments. */}}
{{- define "paradraft.gateway" -}}
name: gateway
{{ include "paradraft.container" . }}
  - {{ include "paradraft.secretVariable" (list . "PARADRAFT_API_KEY" "api-key") }}
  - {{ include "paradraft.secretVariable" (list . "PARADRAFT_ADMIN_KEY" "admin-key") }}
  - {{ include "paradraft.noGpus" . }}
  {{- if eq .Values.layout "kuberay" }}
  - {name: RAY_AUTH_MODE, value: token}
  - {{ include "paradraft.secretVariable" (list . "RAY_AUTH_TOKEN" "auth_token") }}
  {{- end }}
ports: [{name: http, containerPort: 8000}]
resources: {{ toJson .Values.gateway.resources }}
startupProbe:
  httpGet: {path: /health, port: http}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: {{ div .Values.startupSeconds 5 }}
livenessProbe:
  httpGet: {path: /health, port: http}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /ready, port: http}
  periodSeconds: 5
  timeoutSeconds: 5
lifecycle:
  preStop: {sleep: {seconds: {{ include "paradraft.pauseSeconds" . }}}}
{{- end }}

{{/* Takes a worker's role and its port. The command gives up after 15 s. */}}
{{- define "paradraft.workerProbe" -}}
exec:
  command: [paradraft, probe, {{ first . }}, "127.0.0.1:{{ last . }}"]
periodSeconds: 10
timeoutSeconds: 20
{{- end }}
