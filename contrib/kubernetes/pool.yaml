# All the rights that a Kubernetes pool needs. See docs/guides/kubernetes.md.
#
# Whoever may create pods in a namespace can read its Secrets. So jobs get a namespace of their own, apart from that of
# the account which starts them.
apiVersion: v1
kind: Namespace
metadata:
  name: stoker
---
apiVersion: v1
kind: Namespace
metadata:
  name: stoker-jobs
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: stoker
  namespace: stoker
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: stoker-pool
  namespace: stoker-jobs
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, delete, get, list, watch]
  # To reach the agent in a pod. kubectl opens the stream with either verb.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [create, get]
  # For the Job that owns the pods, and takes them with it if Stoker goes away.
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, delete, patch]
  # Only for the variables of services, and for a container's credentials.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create, delete]
  # Only to say why a service failed, or why a pod does not start.
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: stoker-pool
  namespace: stoker-jobs
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: stoker-pool}
subjects:
  - {kind: ServiceAccount, name: stoker, namespace: stoker}
---
# To choose nodes by their GPUs, and to show them in the fleet.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: stoker-read-nodes
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: stoker-read-nodes
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stoker-read-nodes}
subjects:
  - {kind: ServiceAccount, name: stoker, namespace: stoker}
