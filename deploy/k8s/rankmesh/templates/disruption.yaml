{{- $budget := .Values.podDisruptionBudget }}
{{- if $budget.enabled -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "rankmesh.metadata" (list . "rank" "") | nindent 2 }}
spec:
  {{- if eq .Values.workload "Job" }}
  # Kubernetes cannot count a Job's unavailable pods.
  minAvailable: {{ sub .Values.replicas $budget.maxUnavailable | max 0 }}
  {{- else }}
  maxUnavailable: {{ int $budget.maxUnavailable }}
  {{- end }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "rankmesh.selector" (list . "rank") | nindent 6 }}
{{- if not .Values.etcd.external.endpoints }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "rankmesh.metadata" (list . "etcd" "-etcd") | nindent 2 }}
spec:
  # By default, as many as a quorum can spare.
  maxUnavailable: {{ include "rankmesh.text" $budget.etcdMaxUnavailable | default (div .Values.etcd.replicas 2) }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "rankmesh.selector" (list . "etcd") | nindent 6 }}
{{- end }}
{{- end }}
