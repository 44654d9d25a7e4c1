# Two pods of eight GPUs, each with its own launcher. Supply an image with shunter[cuda] installed, and a
# ReadWriteMany claim named shunter-runs. Then: kubectl apply -f examples/clusters/kubernetes.yaml
apiVersion: v1
kind: Service
metadata:
  name: shunter
spec:
  clusterIP: None # Gives each pod a name in DNS.
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: shunter
---
apiVersion: batch/v1
kind: Job
metadata:
  name: shunter
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 3
  podFailurePolicy: # A preemption is no failure, for either pod.
    rules:
      - action: Ignore # The pod that was preempted or evicted, or whose node was lost.
        onPodConditions: [{ type: DisruptionTarget }]
      - action: Ignore # The other pod, which saved and stopped with it.
        onExitCodes: { operator: In, values: [143] }
  template:
    spec:
      subdomain: shunter
      restartPolicy: Never
      terminationGracePeriodSeconds: 330 # Longer than --grace.
      containers:
        - name: train
          image: YOUR-IMAGE
          command: [shunter, launch]
          args:
            - --nodes=2
            - --node-rank=$(NODE_RANK)
            - --coordinator=shunter-0.shunter:29400
            - --restarts=3
            - --stall=300
            - --logs=/runs/logs
            - -m
            - shunter
            - train
            - --mesh=data=2,fsdp=8
            - --out=/runs/first
          env:
            - name: SHUNTER_JOIN_TIMEOUT # A preempted pod may wait long for a node, and the other for it.
              value: "604800"
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - { name: runs, mountPath: /runs }
            - { name: shared-memory, mountPath: /dev/shm }
      volumes:
        - name: runs
          persistentVolumeClaim:
            claimName: shunter-runs
        - name: shared-memory # NCCL needs more than a container's default.
          emptyDir:
            medium: Memory
