"""The integer LSTM."""
