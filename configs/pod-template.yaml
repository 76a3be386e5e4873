# A template for the Kubernetes glue (--template-yaml) that keeps the store on each node.
# The pods of a node can all write there, so they must trust each other.
apiVersion: v1
kind: Pod
spec:
  containers:
    - env:
        - name: AGENT_TORCH_CACHE_DIR
          value: /var/cache/agent-torch
      volumeMounts:
        - name: agent-torch
          mountPath: /var/cache/agent-torch
  volumes:
    - name: agent-torch
      hostPath:
        path: /var/cache/agent-torch
        type: DirectoryOrCreate
