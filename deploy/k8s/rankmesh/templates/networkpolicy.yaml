{{- /* Only ingress is limited: a trainer fetches its data from anywhere. A node's probes are always let in. */}}
{{- $policy := .Values.networkPolicy }}
{{- if $policy.enabled -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "rankmesh.metadata" (list . "rank" "") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "rankmesh.selector" (list . "rank") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 7400}]
      from:
        {{- range list "rank" "test" }}
        - podSelector:
            matchLabels:
              {{- include "rankmesh.selector" (list $ .) | nindent 14 }}
        {{- end }}
        {{- with $policy.rankFrom }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    # This port tells other hosts nothing but the rank's health.
    - ports: [{port: 7401}]
    - ports: [{port: 7402}]
      {{- with $policy.metricsFrom }}
      from: {{ toJson . }}
      {{- end }}
{{- if not .Values.etcd.external.endpoints }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "rankmesh.metadata" (list . "etcd" "-etcd") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "rankmesh.selector" (list . "etcd") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 2379}]
      from:
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: rankmesh}
        {{- with $policy.etcdFrom }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    - ports: [{port: 2380}]
      from:
        - podSelector:
            matchLabels:
              {{- include "rankmesh.selector" (list . "etcd") | nindent 14 }}
    - ports: [{port: 2381}]
      {{- with $policy.metricsFrom }}
      from: {{ toJson . }}
      {{- end }}
{{- end }}
{{- end }}
