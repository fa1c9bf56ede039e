"""What each operator computes: the frozen task, its FLOPs and a float64 reference."""
