{{- $domain := printf "%s.%s.svc" (include "rankmesh.fullname" .) .Release.Namespace }}
{{- if and .Values.tls.enabled (not .Values.tls.existingSecret) }}
---
{{ include "rankmesh.certificate" (list . "rank" "-tls" $domain (print "*." $domain)) }}
{{- end }}
{{- /* etcd has an authority of its own, so that jobs which share it cannot reach each other's ranks. */}}
{{- if and .Values.etcd.tls.enabled (not .Values.etcd.tls.existingSecret) (not .Values.etcd.external.endpoints) }}
{{- $service := printf "%s-etcd.%s.svc" (include "rankmesh.fullname" .) .Release.Namespace }}
---
{{ include "rankmesh.certificate" (list . "etcd" "-etcd-tls" $service (print "*." (include "rankmesh.etcd.domain" .))) }}
{{- end }}
