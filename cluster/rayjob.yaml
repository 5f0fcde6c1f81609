# Qwen3-8B on 4 x 8 GPUs, for KubeRay 1.5.1 or later. It needs:
#   - the Dockerfile's image, under the name in `image`
#   - a ReadWriteMany volume claim `flowbal-shared`, for the run folder and the model cache
#   - optionally a Secret `flowbal-secrets`, with HF_TOKEN and WANDB_API_KEY
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: flowbal
spec:
  entrypoint: flowbal train /opt/flowbal/examples/4-four-nodes.yaml output_dir=/shared/runs/four-nodes
  backoffLimit: 3  # each retry gets a new cluster, and resumes from the last checkpoint
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token  # KubeRay makes the token, and gives it to every pod
    headGroupSpec:
      # The operator polls the dashboard, so it is reachable inside Kubernetes, with the token, and not from outside.
      serviceType: ClusterIP
      enableIngress: false
      rayStartParams:
        num-gpus: "0"
      template:
        spec:
          securityContext: &user
            runAsNonRoot: true
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
          containers:
            - name: head  # the driver and the graders
              image: &image flowbal:0.1.0
              env: &env
                - {name: HF_HOME, value: /shared/huggingface}
                - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "600"}  # for the run to save after `ray job stop`
              envFrom: &secrets
                - secretRef: {name: flowbal-secrets, optional: true}
              resources:
                limits: {cpu: "32", memory: 128Gi}
              volumeMounts: &mounts
                - {name: shared, mountPath: /shared}
                - {name: shm, mountPath: /dev/shm}
          volumes: &volumes
            - name: shared
              persistentVolumeClaim: {claimName: flowbal-shared}
            - name: shm
              emptyDir: {medium: Memory}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            securityContext: *user
            containers:
              - name: worker
                image: *image
                env: *env
                envFrom: *secrets
                resources:
                  limits: {cpu: "64", memory: 512Gi, nvidia.com/gpu: "8"}
                volumeMounts: *mounts
            volumes: *volumes
