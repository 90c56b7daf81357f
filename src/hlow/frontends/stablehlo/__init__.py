"""From StableHLO to HLO: `entry` starts it, `importer` walks the ops, and `legalisation` has a handler for each."""
