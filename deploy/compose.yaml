# Three servers that share a bucket, behind nginx. docs/scaling.md explains it.
name: kernelexec

x-server: &server
  build:
    context: ..
    dockerfile: deploy/Containerfile
    args:
      EXTRAS: server,analysis,bucket
  command: [serve, --host, 0.0.0.0, --state-dir, "${STATE_DIR:?give a URL such as s3://bucket/prefix}"]
  environment:
    KERNELEXEC_TOKEN: ${KERNELEXEC_TOKEN:?give the token that all servers accept}
    AWS_ACCESS_KEY_ID:
    AWS_SECRET_ACCESS_KEY:
    AWS_REGION:
    AWS_ENDPOINT_URL:
  cap_drop: [ALL]
  security_opt: [no-new-privileges]
  init: true
  restart: unless-stopped
  stop_grace_period: 2m # For running cells, and then for the last uploads.

# The addresses are fixed because nginx hashes them, and looks a name up only once.
services:
  server-1:
    <<: *server
    networks: { default: { ipv4_address: 10.77.0.11 } }
  server-2:
    <<: *server
    networks: { default: { ipv4_address: 10.77.0.12 } }
  server-3:
    <<: *server
    networks: { default: { ipv4_address: 10.77.0.13 } }
  proxy:
    image: nginx:stable
    ports: ["127.0.0.1:8700:8700"]
    volumes: ["./nginx.conf:/etc/nginx/nginx.conf:ro"]
    restart: unless-stopped

networks:
  default:
    ipam:
      config: [{ subnet: 10.77.0.0/24 }]
