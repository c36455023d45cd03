"""Training a model to predict a column of a table from its sequences, and using that model."""
