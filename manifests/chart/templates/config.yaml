{{- if and .Values.config .Values.configFile -}}
{{- fail "Set either config or configFile, not both." -}}
{{- end -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "aliquot.fullname" . }}-config
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "aliquot.labels" . | nindent 4 }}
data:
  {{- if .Values.configFile }}
  config.yaml: {{ quote .Values.configFile }}
  {{- else }}
  config.yaml: |
    {{- toYaml (.Values.config | default dict) | nindent 4 }}
  {{- end }}
