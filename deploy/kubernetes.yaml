# One cell on two nodes of 8 GPUs. It needs the LeaderWorkerSet controller, an image built from
# deploy/Dockerfile, a volume claim named "models", and a secret:
#
#   kubectl create secret generic lockstep --from-literal=join-token="$(openssl rand -hex 24)"
#
# It has not been applied to a cluster. Its arguments are tested with lockstep plan.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: lockstep
spec:
  replicas: 1
  # The leader is not ready until the workers have joined, so they must not wait for it.
  startupPolicy: LeaderCreated
  leaderWorkerTemplate:
    size: 2
    # Only a failed pod restarts. The leader keeps its requests, and waits for that node to rejoin.
    restartPolicy: None
    leaderTemplate:
      metadata:
        labels: {app: lockstep, role: leader}
      spec:
        terminationGracePeriodSeconds: 120
        volumes: &volumes
          - {name: models, persistentVolumeClaim: {claimName: models, readOnly: true}}
          - {name: shm, emptyDir: {medium: Memory, sizeLimit: 16Gi}}
        containers:
          - <<: &node
              name: lockstep
              image: lockstep
              args:
                - serve
                - --model-path=/models/DeepSeek-V2
                - --tp=16
                - --host=0.0.0.0
                - --nnodes=$(LWS_GROUP_SIZE)
                - --node-rank=$(NODE_RANK)
                - --dist-init-addr=$(LWS_LEADER_ADDRESS):20000
              env:
                - name: NODE_RANK
                  valueFrom:
                    fieldRef:
                      fieldPath: metadata.labels['leaderworkerset.sigs.k8s.io/worker-index']
                - name: LOCKSTEP_JOIN_TOKEN
                  valueFrom:
                    secretKeyRef: {name: lockstep, key: join-token}
              # For RDMA, also ask for your device plug-in's resource, such as rdma/hca.
              # Without a request for CPUs, a pod is the first to be starved and evicted. A limit on
              # them would throttle the ranks, which poll.
              resources:
                requests: {cpu: 32, memory: 128Gi}
                limits: {nvidia.com/gpu: 8}
              securityContext:
                capabilities: {add: [IPC_LOCK]}
              volumeMounts:
                - {name: models, mountPath: /models, readOnly: true}
                - {name: shm, mountPath: /dev/shm}
            ports:
              - {name: http, containerPort: 30000}
            readinessProbe:
              httpGet: {path: /health, port: http}
              periodSeconds: 5
            # Not /health, which is 503 while the cell loads or recovers. A cell that gives up exits.
            livenessProbe:
              tcpSocket: {port: http}
              periodSeconds: 10
              failureThreshold: 6
    workerTemplate:
      metadata:
        labels: {app: lockstep, role: worker}
      spec:
        terminationGracePeriodSeconds: 120
        volumes: *volumes
        containers:
          - *node
---
apiVersion: v1
kind: Service
metadata:
  name: lockstep-api
spec:
  selector: {app: lockstep, role: leader}
  ports:
    - {name: http, port: 30000, targetPort: http}
