# One pod for each replica. It needs Kubernetes 1.29.
apiVersion: batch/v1
kind: Job
metadata:
  name: training
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  # Each replica is replaced by itself, and only once its last pod is gone.
  backoffLimitPerIndex: 20
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      # Neither a pre-emption nor a drain counts as a failure.
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget}]
      - action: Ignore
        onExitCodes: {operator: In, values: [75]}
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      # For one step, and the last replica's checkpoint.
      terminationGracePeriodSeconds: 120
      securityContext: {fsGroup: 65534}
      containers:
        - name: replica
          image: stayline-trainer
          # The launcher starts a process for each GPU, restarts them in place, and passes SIGTERM on.
          command:
            - stayline
            - run
            - --replicas=1
            - --shards=1
            - --name=replica-$(REPLICA_GROUP_ID)
            - --min_replicas=2
            - --checkpoint_dir=/checkpoints
            - --drain_on_sigterm
            - --
            - python
            - /examples/hsdp.py
          env:
            - {name: STAYLINE_LIGHTHOUSE, value: "lighthouse-0:29510,lighthouse-1:29510"}
            - name: STAYLINE_TOKEN
              valueFrom:
                secretKeyRef: {name: stayline, key: token}
            - name: STAYLINE_JOB
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}
            # A pod that is replaced after the job's end is then told that it has ended.
            - name: STAYLINE_RUN_ID
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']"}
            - name: REPLICA_GROUP_ID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            # The same as `completions`. A trainer with no global_batch computes that from it.
            - {name: NUM_REPLICA_GROUPS, value: "4"}
          resources:
            requests: {cpu: "2", memory: 4Gi}
            # For GPUs, with as many --shards:
            # limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: checkpoints, mountPath: /checkpoints}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        # NCCL and a loader's workers need more than a container's 64 MiB. It counts as memory.
        - name: shared-memory
          emptyDir: {medium: Memory}
        - name: checkpoints
          persistentVolumeClaim: {claimName: training-checkpoints}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: training-checkpoints
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 10Gi}
