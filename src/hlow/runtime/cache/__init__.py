"""The compilation cache: `store` keeps checked files, `keys` names them, and they hold `images` and `interfaces`."""
