"""The command line."""

from hlow.installation import check_system

check_system()
