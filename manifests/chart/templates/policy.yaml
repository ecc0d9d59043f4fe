{{- if .Values.admissionPolicy -}}
{{- $name := printf "%s-own-node" (include "aliquot.fullname" .) -}}
{{- $user := printf "system:serviceaccount:%s:%s-plugin" .Release.Namespace (include "aliquot.fullname" .) -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels:
    {{- include "aliquot.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE, DELETE]
        resources: [resourceslices, resourceclaims/status]
  matchConditions:
    - name: plugin
      expression: 'request.userInfo.username == {{ toJson $user }}'
  variables:
    - name: node
      expression: 'request.userInfo.?extra[?"authentication.kubernetes.io/node-name"][?0].orValue("")'
    - name: driver
      expression: '{{ toJson .Values.driverName }}'
    - name: isSlice
      expression: 'request.resource.resource == "resourceslices"'
    - name: before
      expression: 'dyn(oldObject != null ? oldObject : object)'
    - name: after
      expression: 'dyn(object != null ? object : oldObject)'
  validations:
    - expression: 'variables.node != ""'
      message: the plugin's token names no node; only a pod's own token does
      reason: Forbidden
    # These fields are immutable, so the stored slice speaks for the new one.
    - expression: >-
        !variables.isSlice || (variables.before.spec.driver == variables.driver
        && variables.before.spec.?nodeName.orValue("") == variables.node
        && variables.before.spec.pool.name == variables.node)
      messageExpression: '"the plugin on " + variables.node + " may write only its own ResourceSlices"'
      reason: Forbidden
    - expression: >-
        variables.isSlice || (variables.before.status.?allocation.devices.results.orValue([])
        .exists(result, result.driver == variables.driver && result.pool == variables.node)
        && variables.after.status.?allocation == variables.before.status.?allocation
        && variables.after.status.?reservedFor == variables.before.status.?reservedFor)
      messageExpression: >-
        "the plugin on " + variables.node + " may write only status.devices, of claims that hold its own devices"
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "aliquot.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
