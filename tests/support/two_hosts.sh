# Run a command on the first of two hosts, whose only network is the wire between them. Each is named by its address.
# They are namespaces that need no privilege, and go with their processes.

first='
    ip link set lo up
    hostname 192.0.2.1
    ip link add name wire type veth peer name wire netns "$OTHER_HOST"
    ip address add 192.0.2.1/24 dev wire
    ip link set wire up
    nsenter --target "$OTHER_HOST" --net sh -ec "ip address add 192.0.2.2/24 dev wire; ip link set wire up"
    # Linux takes up to a second to mark a link as running, and until then libfabric finds no address to listen on.
    for host in $$ "$OTHER_HOST"; do
        until nsenter --target "$host" --net ip link show wire | grep -q "state UP"; do sleep 0.05; done
    done
    exec "$@"'

# Its shell stays, so that other_host.sh can enter it.
second='
    ip link set lo up
    hostname 192.0.2.2
    OTHER_HOST=$$ unshare --net --uts sh -ec "$@"
    exit'

exec unshare --map-root-user --net --uts sh -ec "$second" second "$first" first "$@"
