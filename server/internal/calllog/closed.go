package calllog

// closedCapacity is how many closed communicators a Closed is sure to hold.
const closedCapacity = 1 << 15

// Closed is the set of communicators that a rank has closed most recently. With
// it, a peer that still uses one gets an error instead of waiting. It holds the
// latest closedCapacity IDs and never more than twice that, so a job may make and
// close communicators for ever. Its zero value is empty. It needs the caller's lock.
type Closed struct{ newer, older map[uint64]struct{} }

// Add records an ID, and may forget the oldest.
func (c *Closed) Add(id uint64) {
	if c.newer == nil || len(c.newer) == closedCapacity {
		c.newer, c.older = map[uint64]struct{}{}, c.newer
	}
	c.newer[id] = struct{}{}
}

// Has reports whether the ID is among those held.
func (c *Closed) Has(id uint64) bool {
	_, newer := c.newer[id]
	_, older := c.older[id]
	return newer || older
}
