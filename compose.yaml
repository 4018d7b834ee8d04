# A coordinator and its trainers on one machine: docker compose up --build
# docs/deployment.md lists the variables, which can go in a file .env beside this one.
name: hivetrain

x-service: &service
  build:
    context: .
    args:
      TORCH_INDEX_URL: ${TORCH_INDEX_URL:-}
      EXTRAS: ${EXTRAS:-data,lora,s3}
  # Docker would also restart after bad input, so the supervisor does the restarting.
  entrypoint: [python, /opt/supervise.py]
  restart: "no"
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local

# Each variable is passed on only if it is set.
x-keys: &keys
  HF_TOKEN:
  WANDB_API_KEY:
  HIVETRAIN_WANDB_PROJECT:
  HIVETRAIN_BUCKET:
  AWS_ACCESS_KEY_ID:
  AWS_SECRET_ACCESS_KEY:
  AWS_SESSION_TOKEN:
  AWS_ENDPOINT_URL:
  AWS_DEFAULT_REGION:

x-trainer: &trainer
  <<: *service
  # Volunteers outside could not dial a container, so these trainers do not reduce.
  command: [--join, /meeting/coordinator, --at, /dns4/coordinator/tcp/31337, trainer, --client_mode]
  environment:
    <<: *keys
    HIVETRAIN_INVITE:
    HIVETRAIN_USE_HUB_LOGIN:
    HIVETRAIN_NAME:
    HIVETRAIN_MAX_HOURS:
    OMP_NUM_THREADS:
  volumes:
    # Each replica takes the first free folder in it, and with that an identity.
    - trainers:/state
    - meeting:/meeting:ro
  depends_on:
    coordinator:
      condition: service_healthy
  stop_grace_period: 1m

services:
  coordinator:
    <<: *service
    command:
      - --announce
      - /meeting/coordinator
      - coordinator
      - --config=${CONFIG:-tiny.yaml}
      - --output_dir=/state/run
      - --host_maddrs=/ip4/0.0.0.0/tcp/31337
      - --dashboard_host=0.0.0.0
      - --dashboard_port=8484
    working_dir: /job
    environment:
      <<: *keys
      HIVETRAIN_ADDRESS:
      HIVETRAIN_DATA:
      HIVETRAIN_MAX_STEPS:
      HIVETRAIN_HUB_REPO:
      HIVETRAIN_HUB_PUBLIC:
    volumes:
      - ${JOB_DIR:-./configs}:/job:ro
      - coordinator:/state
      - meeting:/meeting
    # Docker's published ports go round the host's firewall, so both start on loopback.
    ports:
      - ${RUN_HOST:-127.0.0.1}:31337:31337
      - ${DASHBOARD_HOST:-127.0.0.1}:8484:8484
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - >-
          import http.client as h, sys; c = h.HTTPConnection('127.0.0.1:8484');
          c.request('GET', '/healthz'); sys.exit(c.getresponse().status != 200)
      interval: 10s
      timeout: 5s
      retries: 6
      # A first start may download a model and tokenise a corpus.
      start_period: 1h
    # It writes a checkpoint on the way out, and pushes it.
    stop_grace_period: 10m

  trainer:
    <<: *trainer
    deploy:
      replicas: ${TRAINERS:-2}

  gpu-trainer:
    <<: *trainer
    profiles: [gpu]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: ["${GPU:-0}"]
              capabilities: [gpu]

volumes:
  coordinator:
  trainers:
  # Holds only the end of the join line, so that no trainer sees its key.
  meeting:
