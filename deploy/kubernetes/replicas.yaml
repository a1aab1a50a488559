# Replicas of one model. They need the Secret `ltserve` and the claim `ltserve-models`: see docs/guides/deployment.md.
apiVersion: apps/v1
kind: StatefulSet # a data folder has one owner
metadata:
  name: ltserve
spec:
  replicas: 2
  serviceName: ltserve-pods
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: ltserve}
  template:
    metadata:
      labels: {app.kubernetes.io/name: ltserve}
    spec:
      enableServiceLinks: false # a Service named `lt` would set LT_PORT, which is --port
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 40 # the sleep, the drain, and time to exit
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: ltserve}
      containers:
        - name: ltserve
          image: ltserve:latest
          args:
            - /models/model.pt2
            - --port=8000
            - --grpc-port=50051
            - --data-dir=/data
            - --adapter-dir=/adapters
            - --memory=3GiB # under the limit, as it does not cover request bodies
            - --max-disk=8GiB # under the volume's size
            - --drain-timeout=25
          env:
            - name: LT_API_KEY
              valueFrom:
                secretKeyRef: {name: ltserve, key: api-key}
            - name: LT_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: ltserve, key: admin-key}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 50051}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          livenessProbe: # not /health, which fails while the server replaces a worker and keeps its requests
            httpGet: {path: /live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          lifecycle:
            preStop: # the drain refuses new requests, so the pod must first be out of the Services
              sleep: {seconds: 5}
          resources: # the threads follow the CPU limit
            limits: {cpu: "4", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: data, mountPath: /data}
            - {name: adapters, mountPath: /adapters}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: ltserve-models, readOnly: true}
        - name: adapters
          persistentVolumeClaim: {claimName: ltserve-adapters}
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: ltserve-adapters # the replicas follow promotions through it
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 10Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: ltserve
spec:
  selector: {app.kubernetes.io/name: ltserve}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 50051, targetPort: grpc}
---
apiVersion: v1
kind: Service
metadata:
  name: ltserve-admin # files, jobs, batches and stored responses are known only to the replica that made them
spec:
  selector: {app.kubernetes.io/name: ltserve, statefulset.kubernetes.io/pod-name: ltserve-0}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 50051, targetPort: grpc}
---
apiVersion: v1
kind: Service
metadata:
  name: ltserve-pods # each replica's address, for Prometheus and for gRPC clients that balance their own calls
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: ltserve}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 50051, targetPort: grpc}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: ltserve
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow # a replica that cannot start must not hold up a node's drain
  selector:
    matchLabels: {app.kubernetes.io/name: ltserve}
