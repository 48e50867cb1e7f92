# One sweep on a cluster that exists only for it:  kubectl apply -f cluster/kuberay.yaml
# Fill in REGISTRY and BUCKET, build your project into the image at /app, and give the pods access to the bucket.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rayjobs-sweep
spec:
  entrypoint: python -m rayjobs tune /app/sweep.yaml resources.gpus=1 root=s3://BUCKET/corpora --out s3://BUCKET/rayjobs/sweep
  shutdownAfterJobFinishes: true
  backoffLimit: 2            # a retry resumes
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 120}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}      # so that no worker or trial lands here
      template:
        spec:
          containers:
            - name: head
              image: &image REGISTRY/rayjobs:0.1.0
              resources: {limits: {cpu: 2, memory: 12Gi}}
    workerGroupSpecs:
      - groupName: cpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                resources: {limits: {cpu: 8, memory: 16Gi}}
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                resources: {limits: {cpu: 6, memory: 24Gi, nvidia.com/gpu: 1}}
