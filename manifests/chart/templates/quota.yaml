{{- if and .Values.priorityClassQuota (hasPrefix "system-" .Values.priorityClassName) -}}
apiVersion: v1
kind: ResourceQuota
metadata:
  name: {{ include "aliquot.fullname" . }}-critical-pods
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "aliquot.labels" . | nindent 4 }}
spec:
  hard:
    pods: 1M
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [{{ .Values.priorityClassName | quote }}]}
{{- end }}
