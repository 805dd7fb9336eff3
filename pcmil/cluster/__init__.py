"""Scheduling on Ray and recording in MLflow. No science lives here."""
