"""One program on several devices: its collectives as transfers of bytes, and the threads or processes that do them."""
