{{- if eq .Values.workload "StatefulSet" -}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "rankmesh.metadata" (list . "rank" "") | nindent 2 }}
spec:
  replicas: {{ int .Values.replicas }}
  serviceName: {{ include "rankmesh.fullname" . }}
  podManagementPolicy: Parallel
  minReadySeconds: {{ int .Values.statefulSet.minReadySeconds }}
  updateStrategy: {{ toJson .Values.statefulSet.updateStrategy }}
  selector:
    matchLabels:
      {{- include "rankmesh.selector" (list . "rank") | nindent 6 }}
  template:
    {{- include "rankmesh.pod" . | nindent 4 }}
  {{- if eq (include "rankmesh.checkpoint" .) "own" }}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: checkpoint
      spec:
        {{- include "rankmesh.claim" (list .Values.checkpoint "ReadWriteOnce") | nindent 8 }}
  {{- end }}
{{- end }}
