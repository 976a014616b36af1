package link

import (
	pb "github.com/rankmesh/rankmesh/gen/rankmesh/v1"
	"github.com/rankmesh/rankmesh/internal/fault"
)

// timeoutsForLatecomer bounds the wait for a neighbour that answers, but has
// yet to enter the epoch.
const timeoutsForLatecomer = 6

// Goodbye tells everyone that this rank makes no more calls in the epoch. Calls
// that it took part in still complete. No call may be in progress.
func (m *Mesh) Goodbye(reforming bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.goodbye != nil || m.Err() != nil {
		return
	}
	m.goodbye = &pb.Goodbye{Rank: int32(m.cfg.Rank), Reforming: reforming}
	for _, c := range m.channels {
		if c.open {
			m.goodbye.Logs = append(m.goodbye.Logs, c.Log.Summary(c.id))
		}
	}
	m.flood(&pb.Signal{Kind: &pb.Signal_Goodbye{Goodbye: m.goodbye}})
	for _, c := range m.channels {
		for _, s := range c.streams {
			s.close()
		}
	}
	m.payFarewells()
}

// Leave says goodbye and waits, within a bound, until the peers
// hold all that was sent to them and have checked it.
func (m *Mesh) Leave() {
	m.Goodbye(false)
	if len(m.cfg.Members) == 1 {
		return
	}
	// A neighbour that found nobody here would take this rank for dead, and so
	// would a peer that has accepted a dial of ours.
	m.until(timeoutsForLatecomer*m.cfg.Timeout, func() bool {
		for _, step := range []int{-1, +1} {
			if rank := m.neighbour(step); !m.left(rank) {
				m.need(rank)
			}
		}
		for rank, p := range m.peers {
			if p.dialing && p.link == nil && !m.left(rank) {
				return m.Err() != nil
			}
		}
		return true
	})
	m.until(m.cfg.Timeout, func() bool { return m.Err() != nil || m.everyLink(func(l *link) bool { return l.farewell }) })

	m.mu.Lock()
	defer m.mu.Unlock()
	for _, c := range m.channels {
		if begun, _ := c.Log.Counts(); begun > c.lastCall.Load() && !c.leaver.GetReforming() {
			m.fail(fault.ErrMismatch, int(c.leaver.GetRank()), "%s made %d calls on a communicator, but %s left after %d",
				m.Who(m.cfg.Rank), begun, m.Who(int(c.leaver.GetRank())), c.lastCall.Load())
		}
	}
}

// Left reports whether a rank has said goodbye, or is otherwise known to be gone.
func (m *Mesh) Left(rank int) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.left(rank)
}

// left is Left with mu held.
func (m *Mesh) left(rank int) bool {
	p := m.peers[rank]
	return m.goodbyes[rank] != nil || p != nil && p.gone != ""
}

// noteGoodbye acts on any rank's goodbye. mu is held.
func (m *Mesh) noteGoodbye(g *pb.Goodbye) {
	rank := int(g.GetRank())
	if !m.isRank(g.GetRank()) || rank == m.cfg.Rank {
		return
	}
	if m.goodbyes[rank] != nil {
		m.payFarewells() // it may have come second-hand before there was a link
		return
	}
	m.goodbyes[rank] = g
	// A rank that is leaving too passes nothing on: its own goodbye stops the
	// same calls, and all leaving at once would otherwise be quadratic.
	if m.goodbye == nil && m.Err() == nil {
		m.flood(&pb.Signal{Kind: &pb.Signal_Goodbye{Goodbye: g}})
	}
	m.compareGoodbye(g)
	for _, c := range m.channels {
		if s := c.streams[rank]; s != nil {
			s.drain()
		}
		c.noteGoodbye(g)
		c.Wake()
	}
	m.payFarewells()
	m.notify()
}

// noteGoodbye limits the channel to the calls that a leaver made. The mesh's mu
// is held.
func (c *Channel) noteGoodbye(g *pb.Goodbye) {
	for _, log := range g.GetLogs() {
		if log.GetCommunicator() == c.id && log.GetCalls() < c.lastCall.Load() {
			c.leaver = g
			c.lastCall.Store(log.GetCalls())
		}
	}
}

// compareGoodbye checks a leaver's calls against ours, and reports whether we
// have finished them all. mu is held.
func (m *Mesh) compareGoodbye(g *pb.Goodbye) (caughtUp bool) {
	caughtUp = true
	for _, log := range g.GetLogs() {
		c := m.channels[log.GetCommunicator()]
		if c == nil {
			continue
		}
		if d := c.Log.Compare(log); d != nil {
			m.differ(int(g.GetRank()), d)
		}
		if _, ended := c.Log.Counts(); ended < log.GetCalls() {
			caughtUp = false
		}
	}
	return caughtUp
}

// payFarewells answers the goodbyes of linked peers as they fall due. mu is
// held.
func (m *Mesh) payFarewells() {
	m.owing.Store(true) // first, so that a call that ends meanwhile looks again
	owing := false
	for rank, p := range m.peers {
		g := m.goodbyes[rank]
		if g == nil || p.farewell || !p.up() {
			continue
		}
		caughtUp := m.compareGoodbye(g)
		if m.Err() != nil {
			return
		}
		if p.farewell = m.goodbye != nil || caughtUp && p.readers == 0; p.farewell {
			p.link.post(&pb.Signal{Kind: &pb.Signal_Farewell{Farewell: &pb.Farewell{}}})
		} else {
			owing = true
		}
	}
	m.owing.Store(owing)
}

// failLeft ends the epoch because a call needs a rank that has said goodbye.
// mu is held.
func (m *Mesh) failLeft(g *pb.Goodbye) {
	rank := int(g.GetRank())
	if g.GetReforming() {
		m.fail(fault.ErrAborted, rank, "%s has called Reform", m.Who(rank))
	} else {
		m.fail(fault.ErrPeerLost, rank, "%s has left the job", m.Who(rank))
	}
}
