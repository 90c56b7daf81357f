"""The driver and the executables that it makes."""

from hlow.installation import check_system

check_system()
