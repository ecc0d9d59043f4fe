{{- if .Values.webhook.enabled -}}
{{- $name := printf "%s-webhook" (include "aliquot.fullname" .) -}}
{{- $selector := set (include "aliquot.selectorLabels" . | fromYaml) "app.kubernetes.io/component" "webhook" -}}
# The webhook fills this in and renews it, so every rendering of the chart is the same.
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "aliquot.labels" . | nindent 4 }}
type: Opaque
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "aliquot.labels" . | nindent 4 }}
spec:
  selector:
    {{- toYaml $selector | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: https}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "aliquot.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.webhook.replicas }}
  selector:
    matchLabels:
      {{- toYaml $selector | nindent 6 }}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  template:
    metadata:
      labels:
        {{- include "aliquot.labels" . | nindent 8 }}
        app.kubernetes.io/component: webhook
    spec:
      serviceAccountName: {{ $name }}
      imagePullSecrets: {{ include "aliquot.pullSecrets" . }}
      nodeSelector:
        kubernetes.io/os: linux
      # A cluster may have none but GPU nodes.
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- toYaml $selector | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: webhook
          image: {{ include "aliquot.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [webhook]
          env:
            - {name: ALIQUOT_NAMESPACE, value: {{ .Release.Namespace | quote }}}
            - {name: ALIQUOT_NAME, value: {{ $name | quote }}}
            - {name: ALIQUOT_DRIVER_NAME, value: {{ .Values.driverName | quote }}}
            - {name: ALIQUOT_LOG_LEVEL, value: {{ .Values.logLevel | quote }}}
            # A private GKE cluster's firewall lets the control plane reach pods on this port.
            - {name: ALIQUOT_PORT, value: "10250"}
          ports:
            - {name: https, containerPort: 10250}
          readinessProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            timeoutSeconds: 5
            failureThreshold: 9
          # Reviews keep coming until the API server has seen that this pod is going.
          lifecycle:
            preStop:
              sleep: {seconds: 3}
          resources:
            {{- toYaml .Values.webhook.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "aliquot.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- toYaml $selector | nindent 6 }}
{{- end }}
