apiVersion: apps/v1
kind: Deployment
metadata:
  name: gemmserve
spec: # the autoscaler sets the number of replicas
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 25% }
  template:
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # or the Service would set GEMMSERVE_PORT to a URL
      terminationGracePeriodSeconds: 45 # more than the shutdown's delay and timeout together
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: gemmserve }
      containers:
        - name: gemmserve
          image: localhost/gemmserve # name your own build in an overlay
          ports:
            - { name: http, containerPort: 8000 }
            - { name: grpc, containerPort: 50051 }
          env:
            - { name: GEMMSERVE_API_KEY_FILE, value: /etc/gemmserve/keys }
          envFrom:
            - configMapRef: { name: gemmserve }
            - secretRef: { name: gemmserve-store } # the bucket's AWS_ variables
          resources: # the server takes its number of threads from the limit
            requests: { cpu: "4", memory: 5Gi, ephemeral-storage: 1Gi }
            limits: { cpu: "4", memory: 5Gi, ephemeral-storage: 16Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          startupProbe: # probes need no key
            httpGet: { path: /health/live, port: http }
            periodSeconds: 1
            failureThreshold: 300 # a GPU compiles its kernels first
          readinessProbe:
            httpGet: { path: /health/ready, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: { path: /health/live, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: keys, mountPath: /etc/gemmserve, readOnly: true }
      volumes:
        - name: data # copies from the bucket, uploads in progress, and drivers' caches
          emptyDir: {}
        - name: keys # without this Secret no pod starts, so none is ever open to the cluster
          secret:
            secretName: gemmserve-keys
            items: [{ key: keys, path: keys }]
