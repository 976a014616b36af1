package server

// observe adds inspection, metrics and tracing to a rank that does not serve
// yet. In a world of one it has no host.
func (r *Rank) observe() error { return nil }
