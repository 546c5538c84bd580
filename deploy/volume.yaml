# Runs and downloaded models. It has a file of its own so that deleting a cluster leaves it alone.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: evalray-data
spec:
  # Every node mounts it. If the default class cannot do that, add a storageClassName that can.
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 200Gi}}
