{{- if include "paradraft.learns" . }}
{{- $isRay := eq .Values.layout "kuberay" }}
{{- $drafter := include "paradraft.drafter" . }}
{{- $trainer := .Values.learning.trainer }}

{{- if eq $drafter "self" }}
{{- fail "learning cannot train the drafter self, which is a language model." }}
{{- end }}
{{- if and (not $isRay) (has $drafter (list "lookup" "none")) }}
{{- fail (printf "learning cannot start from the drafter %s in the %s layout, which would have no drafter worker to load the result. Set drafter to a trained one, or use the kuberay layout." $drafter .Values.layout) }}
{{- end }}
{{- range concat .Values.gateway.args .Values.workers.args $trainer.args }}
{{- if regexMatch "^--learn(-device)?(=|$)" . }}
{{- fail (printf "Remove %s from args: learning.folder and learning.trainer.device set it." .) }}
{{- end }}
{{- if eq . "--drafter-in-process" }}
{{- fail "learning swaps drafters, which --drafter-in-process rules out." }}
{{- end }}
{{- end }}

{{- if and $isRay (or $trainer.args $trainer.nodeSelector $trainer.tolerations) }}
{{- fail "In the kuberay layout the trainer runs in a worker's pod, so learning.trainer takes no args, nodeSelector or tolerations." }}
{{- end }}
{{- $owner := ternary "workers" "learning.trainer" $isRay }}
{{- $numGpus := include "paradraft.numGpus" (ternary .Values.workers $trainer $isRay).resources | int }}
{{- if ne $trainer.device "cpu" }}
{{- if ge (trimPrefix "cuda:" $trainer.device | int) $numGpus }}
{{- fail (printf "learning.trainer.device is %s, but %s.resources.limits gives the trainer's pod %d GPUs." $trainer.device $owner $numGpus) }}
{{- end }}
{{- else if and $numGpus (not $isRay) }}
{{- fail "learning.trainer.resources has a GPU that would lie idle. Set learning.trainer.device to cuda:0." }}
{{- end }}

{{- if include "paradraft.learnsOnOneNode" . }}
{{- $advice := "A ReadWriteOnce volume keeps all pods on the workers' node. Set learning.volume.accessMode to ReadWriteMany." }}
{{- /* Besides, a disruption budget would then never let that node drain. */}}
{{- if or .Values.autoscaling.enabled (gt (max .Values.workers.replicas .Values.gateway.replicas) 1) }}
{{- fail (print "learning with several replicas or autoscaling needs a volume that nodes can share. " $advice) }}
{{- end }}
{{- range $name, $own := dict "gateway" .Values.gateway "learning.trainer" $trainer }}
{{- range $key, $value := $own.nodeSelector }}
{{- if ne $value (get $.Values.workers.nodeSelector $key) }}
{{- fail (printf "%s.nodeSelector asks for %s=%s, and workers.nodeSelector does not. %s" $name $key $value $advice) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
