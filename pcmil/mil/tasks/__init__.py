"""What a model learns to predict, one file a kind of label. None of it imports torch early."""
