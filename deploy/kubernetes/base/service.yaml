apiVersion: v1
kind: Service
metadata:
  name: gemmserve
spec:
  ports:
    - { name: http, port: 8000, targetPort: http, appProtocol: http }
