# The default model on CPUs. See docs/guides/deploying.md.
image:
  repository: paradraft
  tag: cpu
  pullPolicy: IfNotPresent
  pullSecrets: []

# A hub id, or a folder or GGUF under /models. Gateways download a hub's whole GGUF too.
model: HuggingFaceTB/SmolLM2-135M-Instruct
# The same, or self, bundled, lookup or none. Empty is bundled for the default model, else lookup.
drafter: ""

# sidecar:       a Deployment whose pods have a verifier container and a drafter container.
# one-container: a Deployment whose pods run both in one container, so that they can share GPUs.
# kuberay:       a RayCluster, with the gateway in its head pod and the workers as Ray actors.
layout: sidecar

gateway:
  replicas: 1
  args: []
  resources:
    requests: {cpu: 500m, memory: 512Mi}
    limits: {memory: 2Gi}
  nodeSelector: {}
  tolerations: []

workers:
  replicas: 1
  args: []
  # A CPU worker starts a thread for each core of its limit.
  resources:
    requests: {cpu: 2, memory: 3Gi}
    limits: {cpu: 2, memory: 3Gi}
  sharedMemory: 256Mi
  strategy: {}
  nodeSelector: {}
  tolerations: []

# The drafter's container in the sidecar layout. It takes turns with the verifier on the cores.
sidecar:
  args: []
  resources:
    requests: {cpu: 500m, memory: 1Gi}
    limits: {cpu: 2, memory: 2Gi}

kuberay:
  rayVersion: 2.61.0  # the image's
  headResources:
    requests: {cpu: 1, memory: 4Gi}
    limits: {cpu: 2, memory: 4Gi}

# To download and load the model.
startupSeconds: 600
# For open requests, when a pod is stopped.
drainSeconds: 30
logFormat: json
# More variables for every container, such as HF_TOKEN.
env: []

# A Secret with api-key, admin-key, worker-token and, for Ray, auth_token. Empty makes a random one.
existingSecret: ""
# A Secret with tls.crt, tls.key and ca.crt, for the name paradraft-worker. Empty is no TLS.
workerTlsSecret: ""
# A PersistentVolumeClaim for /models that all pods can mount. Without one each pod downloads.
modelCacheClaim: ""

# Learn better drafters from traffic. The volume holds users' prompts: see docs/guides/learning.md.
# --learn-max-disk and --learn-max-age go in workers.args.
learning:
  enabled: false
  # On the volume. A folder belongs to one model.
  folder: learned
  volume:
    # ReadWriteOnce keeps all pods on one node. Several replicas need ReadWriteMany, with flock.
    accessMode: ReadWriteOnce
    # For the recorded requests, eight drafters and a candidate.
    size: 10Gi
    # Empty is the cluster's default.
    storageClass: ""
    # Your own claim, with the accessMode above. Empty makes one, which outlasts the release.
    existingClaim: ""
  # A pod of its own. In the kuberay layout it runs in a worker's pod, and only device counts.
  trainer:
    # Or cuda:N, among the GPUs of its pod.
    device: cpu
    args: []
    resources:
      requests: {cpu: 2, memory: 4Gi}
      limits: {cpu: 2, memory: 4Gi}
    nodeSelector: {}
    tolerations: []

service:
  type: ClusterIP
  port: 8000

disruptionBudget:
  enabled: true
  maxUnavailable: 1

networkPolicy:
  enabled: true
  # Who may reach the gateway, as a policy's `from`. Empty is anyone. Include Prometheus.
  clients: []
  # Beyond DNS and the release's own pods: HTTPS for the hub, but nothing link-local.
  egress:
    - ports: [{port: 443}]
      to:
        - ipBlock: {cidr: 0.0.0.0/0, except: [169.254.0.0/16]}

# Needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}

# Needs KEDA and the ServiceMonitor. workers.replicas is the minimum.
autoscaling:
  enabled: false
  prometheusUrl: ""
  maxReplicas: 4
  waitingPerReplica: 4
  runningPerReplica: 48
  scaleDownSeconds: 600
