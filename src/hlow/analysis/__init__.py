"""What passes, planners and emitters all ask of a graph. Nothing here changes one."""
