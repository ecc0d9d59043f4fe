{{- if and .Values.config .Values.configFile -}}
{{- fail "Set either config or configFile, not both." -}}
{{- end -}}
{{- /* Helm keeps values as UTF-8 text, so other bytes would not outlast an upgrade. */ -}}
{{- if contains "\x00" (.Values.configFile | default "") -}}
{{- fail "configFile: Helm cannot carry a UTF-16 file; save it as UTF-8." -}}
{{- end -}}
{{- include "aliquot.checkSettings" (list "config" (.Values.config | default dict)) -}}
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
