{{/* A Kubernetes quantity, in bytes. One that is unset gives 0. */}}
{{- define "disagg.bytes" -}}
{{- $text := toString (default 0 .) }}
{{- $units := dict "" 1 "m" 1e-3 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "P" 1e15 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 "Pi" 1125899906842624 }}
{{- $unit := regexFind "[A-Za-z]*$" $text }}
{{- if not (hasKey $units $unit) }}{{ fail (printf "%s is not a size: give one such as 64Gi" $text) }}{{ end }}
{{- printf "%.0f" (mulf (trimSuffix $unit $text) (get $units $unit)) }}
{{- end }}

{{/* The flags that size a worker's tiers, as a JSON list. Takes the role's values, which in an older chart lack them. */}}
{{- define "disagg.tierArgs" -}}
{{- $args := list }}
{{- if ne (toString (dig "hostCacheSize" "" .)) "" }}
  {{- $args = append $args (print "--kv-host-cache-bytes=" (include "disagg.bytes" .hostCacheSize)) }}
{{- end }}
{{- if include "disagg.hasDisk" . }}
  {{- $args = concat $args (list "--kv-disk-cache=/kv-cache" (print "--kv-disk-cache-bytes=" (include "disagg.bytes" .diskCacheSize))) }}
{{- else if .diskCacheVolume }}
  {{- fail "diskCacheVolume holds the disk tier: also give its size, as diskCacheSize" }}
{{- end }}
{{- toJson $args }}
{{- end }}

{{- define "disagg.hasDisk" -}}
{{- if ne (include "disagg.bytes" .diskCacheSize) "0" }}true{{ end }}
{{- end }}

{{/*
A Pod's resources with its tiers added, as JSON. Takes the role's values and the Pod's ranks. Kubernetes takes a limit
for the request if there is none, so a request is made up only where neither was given.
*/}}
{{- define "disagg.resourcesWithTiers" -}}
{{- $resources := deepCopy .own.resources }}
{{- $tiers := dict "memory" .own.hostCacheSize "ephemeral-storage" (ternary .own.diskCacheSize 0 (not .own.diskCacheVolume)) }}
{{- range $name, $size := $tiers }}
  {{- with mul (include "disagg.bytes" $size) $.ranks }}
    {{- $bytes := . }}
    {{- if not (or (dig "requests" $name "" $resources) (dig "limits" $name "" $resources)) }}
      {{- $_ := set $resources "requests" (merge (dict $name "0") (default dict $resources.requests)) }}
    {{- end }}
    {{- range $kind := list "requests" "limits" }}
      {{- with dig $kind $name "" $resources }}
        {{- $_ := set (get $resources $kind) $name (toString (add (include "disagg.bytes" .) $bytes)) }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- toJson $resources }}
{{- end }}
