{{- /*
With files the routes are the user's own, and may not remove x-ipp-pinned.
No value at all, as after `helm upgrade --reuse-values` from an older chart, is `auto`.
*/}}
{{- $wanted := toString .Values.istio.keyGuard }}
{{- $on := or (eq $wanted "true") (and (ne $wanted "false") (empty .Values.files.manifests)) }}
{{- if and $on (eq .Values.gateway.type "istio") }}
apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
metadata:
  # Named after the Gateway, not the release: Envoy refuses a listener that has been given the guard twice.
  name: {{ printf "%s-key-guard" .Values.gateway.name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "ipp.labels" . | nindent 4 }}
spec:
  workloadSelector:
    labels: {gateway.networking.k8s.io/gateway-name: {{ quote .Values.gateway.name }}}
  configPatches:
  - applyTo: HTTP_FILTER
    match:
      context: GATEWAY
      listener:
        filterChain:
          filter:
            name: envoy.filters.network.http_connection_manager
            subFilter: {name: envoy.filters.http.router}
    patch:
      operation: MERGE
      value:
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
          # These run after a route has removed its headers, and before anything is sent.
          upstream_http_filters:
          - name: ipp.key_guard
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.lua.v3.Lua
              default_source_code:
                inline_string: |
                  function envoy_on_request(handle)
                    if handle:headers():get("x-ipp-pinned") then
                      handle:respond(
                        {[":status"] = "503", ["content-type"] = "application/json", ["retry-after"] = "1"},
                        '{"type":"error","error":{"type":"api_error",' ..
                        '"message":"the gateway has no route to the provider of this model yet"}}')
                    end
                  end
          - name: envoy.filters.http.upstream_codec
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.upstream_codec.v3.UpstreamCodec
{{- end }}
