"""The cluster adapter: the engine's ports on NATS JetStream and the NATS MQTT listener."""
