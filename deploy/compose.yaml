# Frigate with atoll as its detector. docs/systemd.md has the detector's lines for Frigate's config.yml.
services:
  atoll:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command: serve --frigate ipc:///run/atoll/zmq_detector
    restart: unless-stopped
    network_mode: none
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    volumes:
      - sockets:/run/atoll
      - cache:/var/cache/atoll

  frigate:
    image: ghcr.io/blakeblackshear/frigate:stable
    restart: unless-stopped
    # Frigate never tries again if its detector is 30 s late.
    depends_on:
      atoll:
        condition: service_healthy
    shm_size: 512mb
    ports:
      - "8971:8971"
    volumes:
      - sockets:/run/atoll
      - ./config:/config
      - ./storage:/media/frigate

volumes:
  sockets:
  cache:
