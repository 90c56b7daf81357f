"""The compilation cache: `keys` names the entries of `system.store` that hold `images` and `interfaces`."""
