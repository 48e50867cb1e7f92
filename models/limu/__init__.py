"""LIMU-BERT: masked pre-training on inertial sensors, and an activity classifier that needs few labels."""
