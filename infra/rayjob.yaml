# Pretraining on 2 nodes of 8 GPUs, for KubeRay. Set the image and the bucket, and make the secret `tiger-gan`
# with the AWS_ variables and MLFLOW_TRACKING_URI. Then:  kubectl apply -f infra/rayjob.yaml
# Rename `rdma/ib` to what `kubectl describe node` lists. Without InfiniBand or RoCE, remove the lines marked RDMA.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: tiger-cc12m
spec:
  entrypoint: >-
    python launch/pretrain_cc12m.py
    --source s3://BUCKET/cc12m --eval_source s3://BUCKET/coco --run s3://BUCKET/runs/cc12m
    --parallel.workers 16 --parallel.min_workers 8
  backoffLimit: 3 # if the head is lost, the same command on a new cluster resumes the run
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          containers:
            - name: head
              image: &image tiger-gan:latest
              envFrom: &secret
                - secretRef:
                    name: tiger-gan
              env:
                - name: RAY_JOB_STOP_WAIT_TIME_S # so that `ray job stop` leaves time for a checkpoint
                  value: "120"
              resources:
                limits: {cpu: 4, memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        template:
          spec:
            containers:
              - name: worker
                image: *image
                envFrom: *secret
                env: # RDMA
                  - {name: NCCL_NET, value: IB} # RDMA: NCCL then fails, where it would fall back to TCP
                securityContext: # RDMA
                  runAsUser: 0 # RDMA: an added capability reaches no other user
                  capabilities: {drop: [ALL], add: [IPC_LOCK]} # RDMA: NCCL locks its buffers in memory
                resources:
                  limits:
                    cpu: 64
                    memory: 256Gi
                    nvidia.com/gpu: 8
                    rdma/ib: 1 # RDMA
                volumeMounts:
                  - {name: shared-memory, mountPath: /dev/shm}
            volumes:
              - name: shared-memory # for NCCL and Ray's object store; a container's own is 64 MB
                emptyDir: {medium: Memory}
