from hlow.host.capsules import pointer_in

__all__ = ["pointer_in"]
