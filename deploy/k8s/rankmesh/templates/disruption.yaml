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
{{- if and (not .Values.etcd.external.endpoints) (gt (int .Values.etcd.replicas) 1) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "rankmesh.metadata" (list . "etcd" "-etcd") | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "rankmesh.selector" (list . "etcd") | nindent 6 }}
{{- end }}
{{- end }}
