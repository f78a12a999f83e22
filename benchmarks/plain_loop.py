"""The peer of `armful serve`: an aiomqtt loop around a River bandit, with no persistence."""

import asyncio
import json
import socket
import sys
from collections import defaultdict

import aiomqtt
from river import bandit


async def serve(port, arms):
    policies = defaultdict(lambda: bandit.EpsilonGreedy(0.1, seed=0))  # River's fastest
    no_delay = [(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)]
    async with aiomqtt.Client("127.0.0.1", port, socket_options=no_delay) as client:
        await client.subscribe("armful/+/+/loss", qos=1)
        print("serving", flush=True)
        async for message in client.messages:
            root = message.topic.value.rpartition("/")[0]
            event, policy = json.loads(message.payload), policies[root]
            policy.update(event["served"], 1 - event["losses"][event["served"]])
            reply = {"seq": event["seq"], "active": policy.pull(arms)}
            await client.publish(f"{root}/ack", json.dumps(reply), qos=1)


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1]), sys.argv[2:]))
