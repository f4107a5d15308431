# `stoker serve` inside the cluster. Apply pool.yaml first. See docs/guides/kubernetes.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: stoker
  namespace: stoker
data:
  stoker.toml: |
    [server]
    listen = "0.0.0.0:8470"
    # Jobs go on in their pods, and the next start takes them over.
    drain = 0

    [pools.cluster]
    kind = "kubernetes"
    namespace = "stoker-jobs"
    image = "ubuntu:24.04"

    # Give every entry a pool. A local job would run in this pod, beside the store and the service account's token.
    [runners."*"]
    pool = "cluster"
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: stoker
  namespace: stoker
spec:
  # A store has one service.
  replicas: 1
  serviceName: stoker
  selector:
    matchLabels: {app.kubernetes.io/name: stoker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: stoker}
    spec:
      serviceAccountName: stoker
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        # Otherwise each start would make the store's private files readable by the group.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: stoker
          # Build it with the Dockerfile beside this file, and put your registry before this name.
          image: stoker:local
          args: [serve, --config, /etc/stoker/stoker.toml]
          # The webhook secrets and tokens that the configuration names.
          envFrom:
            - secretRef: {name: stoker, optional: true}
          ports:
            - {name: http, containerPort: 8470}
          readinessProbe:
            httpGet: {path: /healthz, port: http}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: home, mountPath: /home/stoker}
            - {name: config, mountPath: /etc/stoker}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: stoker}}
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata: {name: home}
      spec:
        # SQLite needs a disk, and not a network file system.
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: stoker
  namespace: stoker
spec:
  selector: {app.kubernetes.io/name: stoker}
  ports:
    - {name: http, port: 8470, targetPort: http}
