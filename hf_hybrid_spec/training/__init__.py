"""Recording traces, replaying them and fitting the predictor."""
