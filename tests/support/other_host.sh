#!/bin/sh
# What mpiexec calls in place of rsh, under two_hosts.sh. It gets the host, and then a command.
shift
exec nsenter --target "$OTHER_HOST" --net --uts sh -c "$*"
