{{/* The forms of the node config's values. A pattern in the schema would show the user only its regex. */}}

{{/* Takes (list key value form), and optionally a word that may stand in place of the form. */}}
{{- define "aliquot.checkValue" -}}
{{- $value := index . 1 }}{{ $words := slice . 3 -}}
{{- $forms := dict
  "size" (list "^[0-9]+(\\.[0-9]+)?(Ki|Mi|Gi|Ti|k|M|G|T)$" "a size with a Kubernetes unit, such as 10Gi or 512Mi")
  "whole" (list "^[0-9]+$" "a whole number, such as 4")
  "flag" (list "^(true|false|yes|no|on|off)$" "true or false") -}}
{{- $form := get $forms (index . 2) -}}
{{- $text := ternary (toString $value) (toJson $value) (kindIs "string" $value) -}}
{{- if not (or (kindIs "invalid" $value) (has $text $words) (regexMatch (first $form) $text)) -}}
{{- fail (printf "%s: '%s' is not accepted; use %s" (first .) $text (prepend $words (last $form) | join ", or ")) -}}
{{- end -}}
{{- end -}}

{{/* Takes (list key settings). */}}
{{- define "aliquot.checkSettings" -}}
{{- $at := index . 0 }}{{ $given := index . 1 -}}
{{- range $key, $form := dict "minimumShare" "size" "mpsServerMemory" "size" "maxShares" "whole" "sampleSeconds" "whole" "burst" "flag" -}}
  {{- include "aliquot.checkValue" (list (print $at "." $key) (index $given $key) $form) -}}
{{- end -}}
{{- include "aliquot.checkValue" (list (print $at ".mpsSharedShm") $given.mpsSharedShm "flag" "auto") -}}
{{- include "aliquot.checkValue" (list (print $at ".policies.graceSeconds") ($given.policies).graceSeconds "whole") -}}
{{- range $n, $xid := $given.ignoredXids -}}
  {{- include "aliquot.checkValue" (list (printf "%s.ignoredXids[%d]" $at $n) $xid "whole") -}}
{{- end -}}
{{- range $n, $split := $given.splits -}}
  {{- include "aliquot.checkValue" (list (printf "%s.splits[%d].into" $at $n) $split.into "whole") -}}
  {{- range $m, $size := $split.sizes -}}
    {{- include "aliquot.checkValue" (list (printf "%s.splits[%d].sizes[%d]" $at $n $m) $size "size" "rest") -}}
  {{- end -}}
{{- end -}}
{{- range $n, $override := $given.overrides -}}
  {{- include "aliquot.checkSettings" (list (printf "%s.overrides[%d].config" $at $n) $override.config) -}}
{{- end -}}
{{- end -}}
