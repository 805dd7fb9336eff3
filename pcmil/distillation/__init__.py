"""From 20x knowledge to 5x features: targets, predictors, adapted encoders and diagnostics."""
