package backend

// A Handle holds a Comm out of users' sight. client.Comm is defined as a
// Handle, so that the SDK's other packages reach its Comm by a conversion:
//
//	(*backend.Handle)(c).Comm()
type Handle struct {
	comm Comm
	_    [0]func() // handles are not comparable
}

// NewHandle returns a handle for c.
func NewHandle(c Comm) *Handle { return &Handle{comm: c} }

// Comm returns nil if h is nil or zero.
func (h *Handle) Comm() Comm {
	if h == nil {
		return nil
	}
	return h.comm
}
