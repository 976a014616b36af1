package p2p

import (
	"slices"
	"time"
)

// A Pending is a send or a receive that is not done.
type Pending struct {
	Send bool
	// Peer is a rank of the world. It and Tag may be Any.
	Peer, Tag int
	Since     time.Time
}

// Pending returns the oldest operations that are not done, and how many there are in all.
func (o *Office) Pending(limit int) (ops []Pending, total int) {
	o.channel.Lock()
	defer o.channel.Unlock()
	for i, op := range o.pending() {
		ops = append(ops, Pending{i < len(o.sends), op.Peer, op.Tag, op.since})
	}
	slices.SortStableFunc(ops, func(a, b Pending) int { return a.Since.Compare(b.Since) })
	return ops[:min(len(ops), limit)], len(ops)
}
