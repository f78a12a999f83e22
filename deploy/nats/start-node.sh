#!/bin/sh
# Usage: start-node.sh n1|n2|n3
# Runs one node of the sample cluster, with its data in ./nats-state/NODE.
set -eu
node=${1:?Give the node name: n1, n2 or n3}
server=${NATS_SERVER:-nats-server}

# NATS 2.9 ignores sync_interval. New files inherit this attribute, which syncs each write.
case $("$server" --version) in *" v2.9."*)
    mkdir -p "nats-state/$node"
    chattr -R +S "nats-state/$node"
esac
exec "$server" -c "$(dirname "$0")/$node.conf"
