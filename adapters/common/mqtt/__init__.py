"""The MQTT connection that the engine and the device client share."""

from armful.adapters.common.mqtt.connection import MqttConnection
from armful.adapters.common.mqtt.failures import Failure
from armful.adapters.common.mqtt.link import Handler, Receipt

__all__ = ["Failure", "Handler", "MqttConnection", "Receipt"]
