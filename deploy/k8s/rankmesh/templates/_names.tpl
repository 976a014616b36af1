{{- define "rankmesh.name" -}}
{{ default .Chart.Name .Values.nameOverride }}
{{- end }}

{{/* At most 47 characters: a StatefulSet's name may have 52, and etcd's adds five. */}}
{{- define "rankmesh.fullname" -}}
{{- $name := include "rankmesh.name" . }}
{{- $full := ternary .Release.Name (printf "%s-%s" .Release.Name $name) (contains $name .Release.Name) }}
{{- $full = default $full .Values.fullnameOverride | replace "." "-" }}
{{- if gt (len $full) 47 }}
{{- $full = printf "%s-%s" (trunc 40 $full | trimAll "-") (sha256sum $full | trunc 6) }}
{{- end }}
{{- $full }}
{{- end }}

{{/* The labels that select pods. Takes (list $ COMPONENT). */}}
{{- define "rankmesh.selector" -}}
app.kubernetes.io/name: {{ include "rankmesh.name" (first .) | quote }}
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Pods bear no version, so that a new chart restarts only those that it changes. */}}
{{- define "rankmesh.podLabels" -}}
{{ include "rankmesh.selector" . }}
app.kubernetes.io/part-of: rankmesh
{{- end }}

{{/* An object's name, namespace and labels, in that order. Takes (list $ COMPONENT NAME_SUFFIX). */}}
{{- define "rankmesh.metadata" -}}
{{- $ := first . -}}
name: {{ include "rankmesh.fullname" $ }}{{ last . }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "rankmesh.podLabels" (initial .) | nindent 2 }}
  app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $.Release.Service }}
  helm.sh/chart: {{ printf "%s-%s" $.Chart.Name $.Chart.Version | replace "+" "_" }}
{{- end }}

{{/* A container's image and pull policy. Takes (list IMAGE_VALUES DEFAULT_TAG). */}}
{{- define "rankmesh.image" -}}
{{- $image := first . }}
{{- $tag := include "rankmesh.text" $image.tag | default (last .) }}
{{- if $image.digest -}}
image: {{ printf "%s@%s" $image.repository $image.digest | quote }}
{{- else -}}
image: {{ list $image.repository $tag | compact | join ":" | quote }}
{{- end }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end }}

{{/* A scalar as text. Helm reads a file's numbers as floats, and would print 1000000 as 1e+06. */}}
{{- define "rankmesh.text" -}}
{{- if kindIs "string" . }}{{ . }}{{ else if not (kindIs "invalid" .) }}{{ toJson . }}{{ end }}
{{- end }}

{{/* A list of scalars as a list of strings, so that `args: [--steps, 500]` works. */}}
{{- define "rankmesh.words" -}}
{{- $words := list }}
{{- range . }}{{ $words = append $words (include "rankmesh.text" .) }}{{ end }}
{{- toJson $words }}
{{- end }}

{{/* Those of the named fields that are set. Takes (list VALUES NAME...). */}}
{{- define "rankmesh.fields" -}}
{{- $set := dict }}
{{- range $name := rest . }}
{{- with get (first $) $name }}{{ $_ := set $set $name . }}{{ end }}
{{- end }}
{{- if $set }}{{ toYaml $set }}{{ end }}
{{- end }}
