"""Recording a script's optimizer and scheduler settings, and applying changed ones after a restore."""
