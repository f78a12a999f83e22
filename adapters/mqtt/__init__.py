"""The `Bus` port on an MQTT broker."""
