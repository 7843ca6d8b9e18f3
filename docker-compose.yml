# docker compose up --build --abort-on-container-failure
#
# CONFIG, DATA, CLIENTS, ATTACK, RESULTS and RUN_AS choose the run: see docs/deployment.md.

x-party: &party
  image: splitaudit
  pull_policy: never
  user: ${RUN_AS:-1000:1000}
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 5s
  init: true  # As process 1, Python would ignore a stop that came before it had set its handler.

x-prepared: &prepared
  prepare: { condition: service_completed_successfully }

x-health: &health
  interval: 15s
  timeout: 10s
  start_period: 60s

x-results: &results ${RESULTS:-./results}:/results

services:
  # Docker makes a missing folder as root. This hands over such a folder, if it is empty, and touches no other.
  results-folder:
    <<: *party
    build: .
    pull_policy: build
    user: root
    cap_add: [CHOWN, DAC_READ_SEARCH]
    network_mode: none
    entrypoint: [find, /results, -maxdepth, "0", -empty, -uid, "0", -exec, chown, "${RUN_AS:-1000:1000}", "{}", ";"]
    command: []
    volumes: [*results]

  prepare:
    <<: *party
    command: [container, prepare]
    network_mode: none
    depends_on:
      results-folder: { condition: service_completed_successfully }
    environment:
      CONFIG: ${CONFIG:-}
      ATTACK: ${ATTACK:-}
      CLIENTS: ${CLIENTS:-}
      CLIENT_CONTAINERS: ${CLIENTS:-3}
    volumes:
      - { type: bind, source: "${DATA:-.}", target: /data, read_only: true }
      - *results
      - server:/parties/server
      - clients:/parties/clients
      - attackers:/parties/attackers

  server:
    <<: *party
    command: [server, /parties/server/server, --listen, "0.0.0.0:50051"]
    depends_on: *prepared
    healthcheck:
      <<: *health
      test: [CMD, splitaudit, health, /parties/server]
    volumes: ["server:/parties/server"]

  client:
    <<: *party
    command: [container, client]
    depends_on: *prepared
    deploy:
      replicas: ${CLIENTS:-3}
    healthcheck:
      <<: *health
      test: [CMD, splitaudit, health, /parties/clients, --server, "server:50051"]
    volumes: ["clients:/parties/clients"]

  attacker:
    <<: *party
    command: [container, attacker]
    depends_on: *prepared
    healthcheck:
      <<: *health
      test: [CMD, splitaudit, health, /parties/attackers, --server, "server:50051"]
    volumes: ["attackers:/parties/attackers"]

  scorer:
    <<: *party
    command: [container, scorer]
    network_mode: none
    depends_on:
      server: { condition: service_completed_successfully }
      attacker: { condition: service_completed_successfully }
    environment:
      RESULTS: ${RESULTS:-results}
    volumes:
      - *results
      - server:/parties/server
      - clients:/parties/clients:ro
      - attackers:/parties/attackers:ro

networks:
  default:
    internal: true

volumes:
  server:
  clients:
  attackers:
