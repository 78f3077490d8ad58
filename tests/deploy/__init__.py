"""What ships for operators: alerts, a dashboard, manifests, and the order of an upgrade."""
