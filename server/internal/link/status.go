package link

import (
	"cmp"
	"slices"
	"time"
)

// Status describes the link to one peer.
type Status struct {
	Rank int
	// State is "dialling", "up", "left" or "lost".
	State                    string
	RoundTrip                time.Duration
	BytesSent, BytesReceived uint64
	// Waited is how long this epoch's calls have waited for the peer.
	Waited time.Duration
}

// Links describes the links that exist or are being made, by rank.
func (m *Mesh) Links() []Status {
	m.mu.Lock()
	defer m.mu.Unlock()
	var links []Status
	for rank, p := range m.peers {
		s := Status{Rank: rank, State: "dialling", Waited: p.waited}
		switch {
		case m.goodbyes[rank] != nil:
			s.State = "left"
		case p.suspect || p.link != nil && p.link.down:
			s.State = "lost"
		case p.link != nil:
			s.State = "up"
		}
		if p.link != nil {
			s.RoundTrip = p.link.roundTrip
			s.BytesSent, s.BytesReceived = p.link.conn.Traffic()
		}
		for _, c := range m.channels {
			if stream := c.streams[rank]; stream != nil {
				s.Waited += time.Duration(stream.waited.Load())
			}
		}
		links = append(links, s)
	}
	slices.SortFunc(links, func(a, b Status) int { return cmp.Compare(a.Rank, b.Rank) })
	return links
}
