{{- if and (eq (include "rankmesh.checkpoint" .) "shared") (not .Values.checkpoint.existingClaim) -}}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "rankmesh.metadata" (list . "rank" "-checkpoint") | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  {{- include "rankmesh.claim" (list .Values.checkpoint "ReadWriteMany") | nindent 2 }}
{{- end }}
