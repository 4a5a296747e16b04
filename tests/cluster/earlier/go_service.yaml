# What the Go service makes for a provider and a model named acme. It leaves defaults to the server.
apiVersion: v1
kind: Service
metadata:
  name: acme
  labels:
    app.kubernetes.io/managed-by: ipp-external-provider-reconciler
    inference.opendatahub.io/external-provider: acme
spec: {type: ExternalName, externalName: acme.example.com, ports: [{port: 443, targetPort: 443}]}
---
apiVersion: networking.istio.io/v1
kind: ServiceEntry
metadata:
  name: acme
  labels:
    app.kubernetes.io/managed-by: ipp-external-provider-reconciler
    inference.opendatahub.io/external-provider: acme
spec:
  hosts: [acme.example.com]
  location: MESH_EXTERNAL
  resolution: DNS
  ports: [{number: 443, name: https, protocol: HTTPS}]
---
apiVersion: networking.istio.io/v1
kind: DestinationRule
metadata:
  name: acme
  labels:
    app.kubernetes.io/managed-by: ipp-external-provider-reconciler
    inference.opendatahub.io/external-provider: acme
spec: {host: acme.example.com, trafficPolicy: {tls: {mode: SIMPLE}}}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: acme
  labels:
    app.kubernetes.io/managed-by: ipp-external-model-reconciler
    inference.opendatahub.io/external-model: acme
spec:
  parentRefs: [{name: maas-default-gateway, namespace: openshift-ingress}]
  rules:
  - &rule
    matches:
    - path: &prefix {type: PathPrefix, value: /NAMESPACE/acme}
      headers: [&provider {type: Exact, name: x-ipp-selected-provider, value: acme}]
    backendRefs: [{name: acme, port: 443}]
    filters:
    - {type: RequestHeaderModifier, requestHeaderModifier: {set: [{name: Host, value: acme.example.com}]}}
    timeouts: {request: 300s}
  - <<: *rule
    matches:
    - path: {type: PathPrefix, value: /}
      headers: [&name {type: Exact, name: X-Gateway-Model-Name, value: acme}, *provider]
  - <<: *rule
    matches: [{path: *prefix}]
  - <<: *rule
    matches: [{headers: [*name]}]
