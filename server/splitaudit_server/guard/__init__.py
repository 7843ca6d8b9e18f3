"""Acting on a detector's objections. The detectors themselves are defences, in splitaudit_core/defences/."""
