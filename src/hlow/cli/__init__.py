"""The command line."""

from hlow.system.installation import check_system

check_system()
