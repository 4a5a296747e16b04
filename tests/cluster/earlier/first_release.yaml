# What the release before endpoint Services made for a provider and a model named acme, as the server stored it.
apiVersion: v1
kind: Service
metadata:
  name: acme
  labels: {app.kubernetes.io/managed-by: ipp-external-provider-reconciler, inference.opendatahub.io/external-provider: acme}
spec:
  ports:
  - {protocol: TCP, port: 443, targetPort: 443}
  type: ExternalName
  sessionAffinity: None
  externalName: acme.example.com
---
apiVersion: networking.istio.io/v1
kind: ServiceEntry
metadata:
  name: acme
  labels: {app.kubernetes.io/managed-by: ipp-external-provider-reconciler, inference.opendatahub.io/external-provider: acme}
spec:
  hosts: [acme.example.com]
  location: MESH_EXTERNAL
  ports:
  - {name: https, number: 443, protocol: HTTPS}
  resolution: DNS
---
apiVersion: networking.istio.io/v1
kind: DestinationRule
metadata:
  name: acme
  labels: {app.kubernetes.io/managed-by: ipp-external-provider-reconciler, inference.opendatahub.io/external-provider: acme}
spec:
  host: acme.example.com
  trafficPolicy:
    tls: {mode: SIMPLE}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: acme
  labels: {app.kubernetes.io/managed-by: ipp-external-model-reconciler, inference.opendatahub.io/external-model: acme}
spec:
  parentRefs:
  - {group: gateway.networking.k8s.io, kind: Gateway, name: maas-default-gateway, namespace: openshift-ingress}
  rules:
  - backendRefs:
    - {group: '', kind: Service, name: acme, port: 443, weight: 1}
    filters:
    - requestHeaderModifier:
        remove: [x-gateway-model-name, x-ipp-selected-provider, x-ipp-destination, x-ipp-pinned, x-ipp-body-length]
        set:
        - {name: Host, value: acme.example.com}
      type: RequestHeaderModifier
    matches:
    - headers:
      - {name: x-ipp-selected-provider, type: Exact, value: acme}
      - {name: x-ipp-pinned, type: Exact, value: 'true'}
      - {name: x-ipp-destination, type: Exact, value: NAMESPACE/acme/acme/d22d1f4e53b44c68}
      path: {type: PathPrefix, value: /NAMESPACE/acme}
    - headers:
      - {name: X-Gateway-Model-Name, type: Exact, value: acme}
      - {name: x-ipp-selected-provider, type: Exact, value: acme}
      - {name: x-ipp-pinned, type: Exact, value: 'true'}
      - {name: x-ipp-destination, type: Exact, value: NAMESPACE/acme/acme/d22d1f4e53b44c68}
      path: {type: PathPrefix, value: /}
    - headers:
      - {name: X-Gateway-Model-Name, type: Exact, value: acme}
      - {name: x-ipp-selected-provider, type: Exact, value: acme}
      - {name: x-ipp-pinned, type: Exact, value: 'true'}
      - {name: x-ipp-destination, type: Exact, value: NAMESPACE/acme/acme/d22d1f4e53b44c68}
      path: {type: Exact, value: /v1/chat/completions}
    - headers:
      - {name: x-ipp-selected-provider, type: Exact, value: acme}
      path: {type: PathPrefix, value: /NAMESPACE/acme}
    - headers:
      - {name: X-Gateway-Model-Name, type: Exact, value: acme}
      - {name: x-ipp-selected-provider, type: Exact, value: acme}
      path: {type: PathPrefix, value: /}
    timeouts: {request: 300s}
  - matches:
    - headers:
      - {name: x-ipp-pinned, type: Exact, value: 'true'}
      path: {type: PathPrefix, value: /NAMESPACE/acme}
    - headers:
      - {name: X-Gateway-Model-Name, type: Exact, value: acme}
      - {name: x-ipp-pinned, type: Exact, value: 'true'}
      path: {type: PathPrefix, value: /}
    - headers:
      - {name: x-ipp-pinned, type: Exact, value: 'true'}
      path: {type: PathPrefix, value: /}
    - headers:
      - {name: x-ipp-selected-provider, type: Exact, value: acme}
      - {name: x-ipp-pinned, type: Exact, value: 'true'}
      path: {type: PathPrefix, value: /NAMESPACE/acme}
    - headers:
      - {name: X-Gateway-Model-Name, type: Exact, value: acme}
      - {name: x-ipp-selected-provider, type: Exact, value: acme}
      - {name: x-ipp-pinned, type: Exact, value: 'true'}
      path: {type: PathPrefix, value: /}
    - headers:
      - {name: X-Gateway-Model-Name, type: Exact, value: acme}
      - {name: x-ipp-pinned, type: Exact, value: 'true'}
      path: {type: Exact, value: /v1/chat/completions}
  - backendRefs:
    - {group: '', kind: Service, name: acme, port: 443, weight: 1}
    filters:
    - requestHeaderModifier:
        remove: [x-gateway-model-name, x-ipp-selected-provider, x-ipp-destination, x-ipp-pinned, x-ipp-body-length]
        set:
        - {name: Host, value: acme.example.com}
      type: RequestHeaderModifier
    matches:
    - path: {type: PathPrefix, value: /NAMESPACE/acme}
    - headers:
      - {name: X-Gateway-Model-Name, type: Exact, value: acme}
      path: {type: PathPrefix, value: /}
    timeouts: {request: 300s}
