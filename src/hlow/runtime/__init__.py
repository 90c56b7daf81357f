"""What a program needs to be called: devices, arguments, custom calls, collectives and the cache. Nothing compiles."""

from hlow.system.installation import check_system

check_system()
